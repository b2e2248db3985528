// Sums over any axes. Half types add in float, and integers wrap around.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime.h"
#include "cuda/walk.h"

namespace spillway::cuda {

struct Reduction {
  const void* input;
  void* output;       // [kept.count]
  DType type;         // a float type, int32 or int64
  Walk kept, summed;  // their offsets `a` add up to one in the input
};

int64_t workspace_bytes(const Reduction& problem);
void reduce(const Reduction& problem, void* workspace, Stream stream);

}  // namespace spillway::cuda
