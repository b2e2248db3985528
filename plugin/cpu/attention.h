// Grouped-query attention on the CPU device.
#pragma once

#include "base/parallel.h"
#include "cuda/attention.h"

namespace spillway::cpu {

inline constexpr int kHeadSizeStep = 16;

// The problem is described as for the GPU, but is float32 in host memory, with no explicit positions.
// Throws, before writing anything, if a length does not fit.
void attend(const cuda::Attention& problem, Parallel& parallel);

}  // namespace spillway::cpu
