// Grouped-query attention on the CPU device.
#pragma once

#include "base/parallel.h"
#include "cuda/attention/attention.h"

namespace spillway::cpu {

inline constexpr int kHeadSizeStep = 16, kLargestHead = 256;

// The problem is described as for the GPU, but is float32 in host memory, with a plain cache and with no
// explicit positions, bias or `lengths` but `last`.
// Throws, before writing anything, if a length does not fit.
void attend(const cuda::Attention& problem, Parallel& parallel);

}  // namespace spillway::cpu
