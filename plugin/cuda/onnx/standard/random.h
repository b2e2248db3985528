// Random tensors, from a counter-based generator: an element depends on the seed, the draw and its index
// alone.
#pragma once

#include "cuda/onnx/standard/types.h"

namespace spillway::cuda {

struct Random {
  void* output;
  DType type;  // a floating-point one
  int64_t count;
  bool normal;          // else uniform, from 0 up to but without 1
  float scale, offset;  // then applied
  uint64_t seed;
  uint64_t* draws;  // so far, in device memory, so that a captured graph draws anew at each replay
};

void generate(const Random& problem, Stream stream);

}  // namespace spillway::cuda
