// com.microsoft::MatMulPacked: Y = activation(A * B^T) with B packed.
#include "cpu/packed.h"
#include "cuda/packed.h"
#include "ops/packed_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

const std::vector<bool> kOptionalInputs = {false, false, true};

Activation read_activation(const Node& node) {
  const std::string name = node.string_attribute("activation_type").value_or("none");
  if (name == "relu2" || name == "relu_squared") return {Activation::Kind::relu2};
  if (name == "silu") return {Activation::Kind::silu};
  require(name == "none", "activation_type must be none, relu2, relu_squared or silu, not '", name, "'");
  return {};
}

class MatMulPacked final : public Kernel {
 public:
  MatMulPacked(const Node& node, const Session& session)
      : session_(session), activation_(read_activation(node)), constant_(node.input(1).constant) {
    weights_.format = format_from_id(required_int(node, "packed_type"), "packed_type");
    weights_.rows = matrix_side(required_int(node, "N"), "N");
    weights_.columns = matrix_columns(required_int(node, "K"), weights_.format, "K");
    weights_.row_stride = row_bytes(weights_.format, weights_.columns);

    require_inputs(node, {"A", "B", "global_scale"}, kOptionalInputs);
    const Value &input = node.input(0), &weights = node.input(1);
    require_float(input, "A");
    require_bytes(weights, "B");
    require(!node.input(2), "global_scale belongs to NVFP4 weights, but B is ", weights_.format);
    if (input.shape) count_rows(*input.shape, weights_.columns, "A");
    if (weights.shape) check_weights(*weights.shape);
    require_output(node, input.type);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), packed = context.input(1);
    const int rows = count_rows(input.shape, weights_.columns, "A");
    check_weights(packed.shape);
    Shape shape = input.shape;
    shape.back() = weights_.rows;
    const Tensor output = context.output(0, shape);
    if (rows == 0) return;
    Matrix weights = weights_;
    if (session_.device() == Device::cpu) {
      weights.data = packed.as<uint8_t>();
      cpu::matmul(weights, input.data, output.data, input.type, rows, activation_,
                  session_.cpu_precision(input.type), context.parallel());
    } else if constexpr (kWithCuda) {
      weights.data = aligned_on_gpu(packed, context);
      cuda::matmul({weights, aligned_on_gpu(input, context), output.data, input.type, rows, activation_,
                    !session_.options().unrounded_weights, constant_ && weights.data == packed.data},
                   context.stream());
    }
  }

 private:
  void check_weights(const Shape& shape) const {
    require_shape(shape, {weights_.rows, weights_.row_stride}, "B");
  }

  const Session& session_;
  Activation activation_;
  bool constant_;     // whether the weights are
  Matrix weights_{};  // without data
};

Value infer(const Node& node) {
  Value output{.type = node.input(0).type, .shape = node.input(0).shape};
  if (output.shape && !output.shape->empty()) output.shape->back() = node.int_attribute("N").value_or(-1);
  return output;
}

}  // namespace

Operator matmul_packed() {
  return {.domain = "com.microsoft",
          .name = "MatMulPacked",
          .on_cpu = true,
          .schema = Schema{kOptionalInputs, infer},
          .check =
              [](const Node& node, Session& session) {
                require_known_attributes(node, {"packed_type", "K", "N", "activation_type"});
                MatMulPacked{node, session};
              },
          .create = [](const Node& node, Session& session) -> std::unique_ptr<Kernel> {
            if (session.device() == Device::cpu) announce_cpu_kernels(node, session);
            return std::make_unique<MatMulPacked>(node, session);
          }};
}

}  // namespace spillway::ops
