// MatMul, its fused form, and Gemm.
#include <algorithm>

#include "ops/onnx/dense/product.h"

namespace spillway::ops {
namespace {

bool is_real(DType type) { return is_float(type) || type == DType::f64; }

// How a tensor is read as matrices.
struct Reading {
  bool transposed;
  bool rows_first;  // the first axis belongs just before the last

  // A vector is a row on the left and a column on the right, and that axis is not in the output.
  Matrices operator()(const Tensor& tensor, bool left) const {
    Axes axes = axes_of(tensor.shape);
    if (axes.size() == 1) return {tensor.data, {}, left ? Axes{} : axes, left ? axes : Axes{}};
    if (rows_first) std::rotate(axes.begin(), axes.begin() + 1, axes.end() - 1);
    if (transposed) std::swap(axes.end()[-2], axes.back());
    return {tensor.data, Axes(axes.begin(), axes.end() - 2), {axes.end()[-2]}, {axes.back()}};
  }
};

class MatMul : public Kernel {
 public:
  MatMul(const Node& node, Libraries& libraries)
      : libraries_(libraries),
        a_{flag(node, "transA"), flag(node, "transBatchA")},
        b_{flag(node, "transB"), flag(node, "transBatchB")},
        alpha_(node.float_attribute("alpha").value_or(1)) {
    check_types(node, is_real, {1, 2});
    libraries.check_product(node, node.type == "MatMul");
  }

  void run(Context& context) override {
    Shape shape;
    multiply(bind(context, shape), libraries_, context);
  }

 protected:
  Product bind(Context& context, Shape& shape) const {
    const Tensor a = context.input(0), b = context.input(1);
    require(!a.shape.empty() && !b.shape.empty(), "scalars cannot be multiplied, got ", a.shape, " and ",
            b.shape);
    Product p{a_(a, true), b_(b, false), nullptr, a.type, alpha_};
    require(p.a.columns[0].extent == p.b.rows[0].extent, "the inner dimensions of ", a.shape, " and ",
            b.shape, " differ");
    shape = broadcast(extents_of(p.a.batch), extents_of(p.b.batch)).shape;
    p.a.batch = broadcast_axes(p.a.batch, shape), p.b.batch = broadcast_axes(p.b.batch, shape);
    for (const Axes& side : {p.a.rows, p.b.columns}) {
      if (!side.empty()) shape.push_back(side[0].extent);
    }
    p.output = context.output(0, shape).data;
    return p;
  }

  Libraries& libraries_;

 private:
  Reading a_, b_;
  float alpha_;
};

class Gemm : public MatMul {
 public:
  Gemm(const Node& node, Libraries& libraries)
      : MatMul(node, libraries), beta_(node.float_attribute("beta").value_or(1)) {}

  void run(Context& context) override {
    const Shape a = context.input(0).shape, b = context.input(1).shape;
    require(a.rank() == 2 && b.rank() == 2, "A and B must be matrices, got ", a, " and ", b);
    Shape shape;
    Product p = bind(context, shape);
    if (const Tensor c = context.input(2); c && beta_ != 0) {
      require(broadcast(c.shape, shape).shape == shape, "C is ", c.shape, ", which does not broadcast to ",
              shape);
      const bool one_row = c.shape == Shape{shape[1]} || c.shape == Shape{1, shape[1]};
      if (one_row && beta_ == 1 && is_float(c.type) && cuda::alignment_of(c.data) == 16) {
        p.bias = c.data;
      } else {
        copy_view(context, c.data, c.type, broadcast_axes(axes_of(c.shape), shape), p.output);
        p.beta = beta_;
      }
    }
    multiply(p, libraries_, context);
  }

 private:
  float beta_;
};

}  // namespace

void add_matmul_operators(std::vector<Operator>& list) {
  list.push_back(with_libraries<MatMul>({"", "MatMul"}));
  list.push_back(with_libraries<MatMul>({"com.microsoft", "FusedMatMul"}));
  list.push_back(with_libraries<MatMul>({"com.microsoft", "TransposeMatMul"}));
  list.push_back(with_libraries<Gemm>({"", "Gemm", 7}));
}

}  // namespace spillway::ops
