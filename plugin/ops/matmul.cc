// ONNX's MatMul.
#include "cuda/matmul.h"

#include "ops/decoder.h"

namespace spillway::ops {
namespace {

class MatMul : public Kernel {
 public:
  explicit MatMul(const Node& node) { check_types(node, is_half, {1}); }

  void run(Context& context) override {
    const Tensor a = context.input(0), b = context.input(1);
    require(!a.shape.empty() && !b.shape.empty(), "scalars cannot be multiplied, got ", a.shape, " and ",
            b.shape);

    // A vector is a row on the left and a column on the right, and that axis is not in the output.
    const Shape left = a.shape.rank() == 1 ? Shape{1, a.shape[0]} : a.shape;
    const Shape right = b.shape.rank() == 1 ? Shape{b.shape[0], 1} : b.shape;
    require(left.back() == right.end()[-2], "the inner dimensions of ", a.shape, " and ", b.shape, " differ");
    auto [shape, batch] =
        broadcast(Shape(left.begin(), left.end() - 2), Shape(right.begin(), right.end() - 2));
    int64_t rows = left.end()[-2];
    if (a.shape.rank() > 1) shape.push_back(rows);
    if (b.shape.rank() > 1) shape.push_back(right.back());

    // With one matrix on the right, the batch is only more rows.
    if (right.product(0, right.rank() - 2) == 1) {
      rows = left.product(0, left.rank() - 1);
      batch = {};
    }
    const auto side = [](int64_t size) { return limited(size, 0, cuda::kMaxDenseSide, "a matrix's side"); };
    const cuda::DenseMatMul problem{a.data,
                                    b.data,
                                    context.output(0, shape).data,
                                    a.type,
                                    side(rows),
                                    side(left.back()),
                                    side(right.back()),
                                    batch};
    const int64_t bytes = cuda::workspace_bytes(problem);
    cuda::matmul(problem, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
  }
};

}  // namespace

void add_matmul_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<MatMul>({"", "MatMul"}));
}

}  // namespace spillway::ops
