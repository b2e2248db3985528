// com.microsoft::GatherPacked: decoded rows of a packed table.
#include "cpu/packed.h"
#include "cuda/product/packed.h"
#include "ops/quantized/packed_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

const std::vector<bool> kOptionalInputs = {false, false};

DType output_type(const Node& node) {
  const int64_t id = node.int_attribute("output_dtype").value_or(static_cast<int>(DType::bf16));
  const auto type = static_cast<DType>(narrow<int>(id, "output_dtype"));
  require(size_of(type) > 0, "output_dtype is ", id, ", which is not a supported type");
  return type;
}

class GatherPacked final : public Kernel {
 public:
  GatherPacked(const Node& node, const Session& session)
      : device_(session.device()),
        format_(format_from_id(required_int(node, "packed_type"), "packed_type")),
        columns_(matrix_columns(required_int(node, "K"), format_, "K")),
        type_(output_type(node)) {
    require_inputs(node, {"data", "indices"}, kOptionalInputs);
    require_bytes(node.input(0), "data");
    if (node.input(0).shape) check_table(*node.input(0).shape);
    const DType index_type = node.input(1).type;
    require(index_type == DType::i32 || index_type == DType::i64, "indices must be int32 or int64, not ",
            index_type);
    require(is_float(type_), "output_dtype must be float32, float16 or bfloat16, not ", type_);
    require_output(node, type_);
  }

  void run(Context& context) override {
    const Tensor data = context.input(0), indices = context.input(1);
    check_table(data.shape);
    Shape shape = indices.shape;
    shape.push_back(columns_);
    const Tensor output = context.output(0, shape);
    const int64_t count = indices.shape.elements();
    if (count == 0) return;
    Matrix table{{format_, static_cast<int>(data.shape[0]), columns_}, {data.as<uint8_t>()}};
    if (device_ == Device::cpu) {
      cpu::gather(table, indices.data, indices.type, count, output.data, type_, context.parallel());
    } else if constexpr (kWithCuda) {
      table.parts[kCodes] = aligned_on_gpu(data, context);
      cuda::gather({table, indices.data, indices.type, count, output.data, type_}, context.stream());
    }
  }

 private:
  void check_table(const Shape& shape) const {
    require_shape(shape, {-1, row_bytes(format_, columns_)}, "data");
    if (shape[0] >= 0) matrix_side(shape[0], "the number of rows of data");
  }

  Device device_;
  Format format_;
  int columns_;
  DType type_;
};

Value infer(const Node& node) {
  Value output{.type = output_type(node), .shape = node.input(1).shape};
  if (output.shape) output.shape->push_back(node.int_attribute("K").value_or(-1));
  return output;
}

}  // namespace

Operator gather_packed() {
  return with_kernel<GatherPacked>({.domain = "com.microsoft",
                                    .name = "GatherPacked",
                                    .on_cpu = true,
                                    .schema = Schema{kOptionalInputs, infer},
                                    .check = [](const Node& node, Session& session) {
                                      require_known_attributes(node, {"packed_type", "K", "output_dtype"});
                                      GatherPacked{node, session};
                                    }});
}

}  // namespace spillway::ops
