// Joins the results of blocks that have divided a query's keys.
#pragma once

#include "cuda/attention/core.cuh"

namespace spillway::cuda {

// For each head of the output, and then each split. A split with a sum of zero leaves its output unwritten.
struct Partials {
  Softmax* softmax;
  float* output;  // [value_size] each
  int splits;
};

inline constexpr int kMaxSplits = 128;

void merge_splits(const Partials& partials, DType type, void* output, int heads, int head_size,
                  Stream stream);

}  // namespace spillway::cuda
