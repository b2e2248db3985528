// Sorting along an axis.
#pragma once

#include "cuda/onnx/standard/types.h"

namespace spillway::cuda {

// The best `count` of each line, in order. Ties go to the lower index. NaN counts as the largest.
struct Sort {
  const void* input;  // [outer, width, inner]
  void* values;       // [outer, count, inner]
  int64_t* indices;   // likewise
  DType type;
  int64_t outer, inner;
  int width, count;
  bool largest;
};

void sort(const Sort& problem, const Scratch& scratch, Stream stream);

}  // namespace spillway::cuda
