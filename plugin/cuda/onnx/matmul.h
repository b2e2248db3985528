// The product of dense float16 or bfloat16 matrices, summed in float.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/walk.h"

namespace spillway::cuda {

inline constexpr int kMaxDenseSide = 1 << 30;
inline constexpr int kMaxFewDenseRows = 48;  // up to here, a product is bound by memory

struct DenseMatMul {
  const void* a;  // [..., rows, depth]
  const void* b;  // [..., depth, columns]
  void* output;   // [batch.count, rows, columns]
  DType type;
  int rows, depth, columns;
  Walk batch;  // counts whole matrices
};

int64_t workspace_bytes(const DenseMatMul& problem);  // at most a tile of output for each resident block
void matmul(const DenseMatMul& problem, void* workspace, Stream stream);

}  // namespace spillway::cuda
