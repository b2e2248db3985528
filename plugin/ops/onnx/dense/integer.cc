// MatMulInteger: a signed product on Tensor Cores, from which the zero points are then taken out.
#include "cuda/onnx/dense/integer.h"

#include "cuda/onnx/matmul.h"
#include "ops/onnx/dense/list.h"
#include "ops/onnx/dense/product.h"

namespace spillway::ops {
namespace {

bool is_byte(DType type) { return type == DType::i8 || type == DType::u8; }

int side(int64_t extent) { return limited(extent, 0, cuda::kMaxDenseSide, "a matrix's side"); }

Shape batch_of(const Shape& shape) { return {shape.begin(), shape.end() - std::min(shape.rank(), 2)}; }

// Input 0 is the left operand and 1 the right. A vector is one line.
cuda::ByteMatrices bind_operand(Context& context, int input) {
  const Tensor x = context.input(input), zero = context.input(input + 2);
  require(!x.shape.empty(), "scalars cannot be multiplied");
  const bool vector = x.shape.rank() == 1, transposed = input == 1 && !vector;
  cuda::ByteMatrices m{.data = x.as<uint8_t>(),
                       .transposed = transposed,
                       .is_unsigned = x.type == DType::u8,
                       .count = batch_of(x.shape).elements(),
                       .lines = vector ? 1 : side(x.shape.end()[transposed ? -1 : -2]),
                       .depth = side(x.shape.end()[transposed ? -2 : -1]),
                       .zero_points = zero.as<uint8_t>()};
  if (!zero || zero.shape.elements() == 1) return m;
  Shape each = x.shape;
  each.end()[transposed ? -2 : -1] = 1;
  require(zero.shape == Shape{m.lines} || zero.shape == each, "the zero point of ", x.shape,
          " must be one number, ", Shape{m.lines}, " or ", each, ", got ", zero.shape);
  m.zero_strides = {zero.shape.rank() == 1 ? 0 : m.lines, 1};
  return m;
}

void pack(cuda::ByteMatrices& m, Context& context) {
  m.packed =
      static_cast<int8_t*>(context.scratch(Shape{m.count, m.padded_lines(), m.padded_depth()}.elements()));
  m.sums = static_cast<int32_t*>(context.scratch(Shape{m.count, m.lines, sizeof(int32_t)}.elements()));
  cuda::pack_bytes(m, context.stream());
}

class MatMulInteger : public Kernel {
 public:
  MatMulInteger(const Node& node, Libraries& libraries) : libraries_(libraries) {
    check_types(node, is_byte, {2});
    decline_unless(is_byte(node.input(1).type), "there is no GPU kernel for ", node.input(1).type);
    libraries.check_product(node, false);
  }

  void run(Context& context) override {
    const Shape left = context.input(0).shape, right = context.input(1).shape;
    cuda::ByteMatrices a = bind_operand(context, 0), b = bind_operand(context, 1);
    require(a.depth == b.depth, "the inner dimensions of ", left, " and ", right, " differ");
    auto [shape, batch] = broadcast(batch_of(left), batch_of(right));
    if (left.rank() > 1) shape.push_back(a.lines);
    if (right.rank() > 1) shape.push_back(b.lines);
    const Tensor output = context.output(0, shape);
    if (output.bytes() == 0) return;
    pack(a, context), pack(b, context);

    // One call takes the innermost axis of the batch, along which both operands have a constant step.
    const int64_t depth = a.padded_depth(), size = a.lines * b.padded_lines();
    const int64_t a_size = a.padded_lines() * depth, b_size = b.padded_lines() * depth;
    auto* products =
        static_cast<int32_t*>(context.scratch(Shape{batch.count, size, sizeof(int32_t)}.elements()));
    const cuda::Walk::Axis& inner = batch.axes[0];
    for (int64_t first = 0; first < batch.count; first += inner.extent) {
      const cuda::Offsets at = batch.locate(first);
      libraries_.cublas.multiply({{a.packed + at.a * a_size, false, depth, inner.stride.a * a_size},
                                  {b.packed + at.b * b_size, true, depth, inner.stride.b * b_size},
                                  products + first * size,
                                  DType::i8,
                                  side(a.lines),
                                  side(depth),
                                  side(b.padded_lines()),
                                  narrow<int>(inner.extent, "the number of matrices")},
                                 scratch_of(context), context.stream());
    }
    cuda::subtract_zero_points(products, a, b, batch, output.as<int32_t>(), context.stream());
  }

 private:
  Libraries& libraries_;
};

}  // namespace

Operator matmul_integer() { return with_libraries<MatMulInteger>({"", "MatMulInteger", 10}); }

}  // namespace spillway::ops
