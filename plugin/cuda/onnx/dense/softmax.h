// Softmax along the middle axis of [outer, length, inner], computed in float.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

inline constexpr int kMaxSoftmaxLength = 1 << 30;

struct Softmax {
  const void* input;
  void* output;
  DType type;
  int64_t outer, inner;
  int length;
  bool logarithm;

  // With `inner` 1, row r of the input first gains row r / bias_repeats % bias_rows of this, unless it is
  // null.
  const void* bias;
  int64_t bias_rows, bias_repeats;
};

void softmax(const Softmax& problem, Stream stream);

}  // namespace spillway::cuda
