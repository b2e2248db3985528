// com.microsoft::GatherBlockQuantized, for integer codes.
#include "cpu/packed.h"
#include "cuda/product/packed.h"
#include "ops/contract/toolkit.h"
#include "ops/quantized/packed_contract.h"
#include "ops/quantized/scaling_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

enum Input { kData, kIndices, kScalesInput, kZerosInput };

class GatherBlockQuantized final : public Kernel {
 public:
  GatherBlockQuantized(const Node& node, const Session& session)
      : device_(session.device()),
        type_(node.input(kData).type),
        gather_axis_(node.int_attribute("gather_axis").value_or(0)),
        quantize_axis_(node.int_attribute("quantize_axis").value_or(1)),
        bits_(node.int_attribute("bits").value_or(4)) {
    decline_unless(type_ == DType::u8 || type_ == DType::u4 || type_ == DType::i4, "data of ", type_,
                   " is not supported");
    block_ = block_size(node.int_attribute("block_size").value_or(128), "block_size");
    require(bits_ == 4 || (type_ == DType::u8 && (bits_ == 2 || bits_ == 8)), "bits cannot be ", bits_,
            " for data of ", type_);
    const Value &data = node.input(kData), &scales = node.input(kScalesInput),
                &zeros = node.input(kZerosInput);
    if (data.constant && scales.constant && data.shape && scales.shape)
      describe(*data.shape, *scales.shape, zeros.constant && zeros.shape ? &*zeros.shape : nullptr);
  }

  void run(Context& context) override {
    const Tensor data = context.input(kData), indices = context.input(kIndices);
    const Tensor scales = context.input(kScalesInput), zeros = context.input(kZerosInput);
    QuantizedGather problem = describe(data.shape, scales.shape, zeros ? &zeros.shape : nullptr);
    Shape shape = unpacked(data.shape);
    const auto axis = shape.erase(shape.begin() + resolve_axis(gather_axis_, shape.rank()));
    shape.insert(axis, indices.shape.begin(), indices.shape.end());
    problem.codes = data.as<uint8_t>(), problem.scales = scales.as<uint8_t>(),
    problem.zeros = zeros.as<uint8_t>();
    problem.indices = indices.data, problem.index_type = indices.type,
    problem.count = indices.shape.elements();
    problem.output = context.output(0, shape).data, problem.type = scales.type,
    problem.output_size = shape.elements();
    if (problem.output_size == 0) return;
    if (device_ == Device::cpu) {
      cpu::gather(problem, context.parallel());
    } else if constexpr (kWithCuda) {
      cuda::gather(problem, context.stream());
    }
  }

 private:
  Shape unpacked(Shape shape) const {
    if (type_ == DType::u8) shape.back() = checked_product(shape.back(), 8 / bits_, "the length of a row");
    return shape;
  }

  QuantizedGather describe(const Shape& data, const Shape& scales, const Shape* zeros) const {
    const int rank = data.rank(), gathered = resolve_axis(gather_axis_, rank),
              quantized = resolve_axis(quantize_axis_, rank);
    const Shape codes = unpacked(data);
    Shape expected = codes;
    const int64_t blocks = expected[quantized] = ceil_div(codes[quantized], block_),
                  row_scales = expected.back();
    require_shape(scales, expected, "scales");
    // Rows of bytes are padded, where those of a 4-bit type follow on.
    const int64_t zero_row_bits = round_up(row_scales * bits_, type_ == DType::u8 ? 8 : 4);
    if (type_ == DType::u8) expected.back() = zero_row_bits / 8;
    if (zeros) require_shape(*zeros, expected, "zero_points");
    return {.bits = static_cast<int>(bits_),
            .default_zero = type_ == DType::u8 ? 1 << (bits_ - 1) : 0,
            .is_signed = type_ == DType::i4,
            .entries = codes[gathered],
            .entry_size = codes.product(gathered + 1, rank),
            .axis_size = codes[quantized],
            .axis_stride = codes.product(quantized + 1, rank),
            .block = block_,
            .blocks = blocks,
            .row_scales = row_scales,
            .zero_row_bits = zero_row_bits};
  }

  Device device_;
  DType type_;
  int64_t gather_axis_, quantize_axis_, bits_, block_;
};

}  // namespace

Operator gather_block_quantized() {
  return with_kernel<GatherBlockQuantized>(
      {.domain = "com.microsoft", .name = "GatherBlockQuantized", .on_cpu = true});
}

}  // namespace spillway::ops
