// Products of strided views of tensors, and the choice of their kernel.
#pragma once

#include "ops/onnx/dense/libraries.h"

namespace spillway::ops {

// Some axes of a tensor, outermost first. A stride counts elements, and is 0 along a broadcast axis.
struct Stride {
  int64_t extent, stride;
};
using Axes = std::vector<Stride>;

Axes axes_of(const Shape& dense);
Axes broadcast_axes(Axes axes, const Shape& to);  // whose extents are theirs, or stand for 1s
Shape extents_of(const Axes& axes);

// Writes the view densely.
void copy_view(Context& context, const void* data, DType type, const Axes& axes, void* to);

// Each of the three lists is read as one index.
struct Matrices {
  const void* data;
  Axes batch, rows, columns;
};

// output = alpha * a * b + beta * output + bias. The batches have equal extents.
struct Product {
  Matrices a, b;
  void* output;  // dense
  DType type;
  float alpha = 1, beta = 0;
  const void* bias = nullptr;  // as cuda::Gemm's
};

// An operand that no kernel can address is copied first.
void multiply(Product product, Libraries& libraries, Context& context);

}  // namespace spillway::ops
