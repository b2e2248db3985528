// Grouped-query attention on the CPU device.
#pragma once

#include "base/parallel.h"
#include "problems/attention.h"

namespace spillway::cpu {

inline constexpr int kHeadSizeStep = 16;

// The problem is described as for the GPU, but is float32 in host memory, with a plain cache and with no
// explicit positions or bias. Its lengths are `last`; or `starts` and `pasts`, with mapped pages.
// Only latent values have a size of their own, and latent queries rotate to their end.
// Throws, before writing anything, if a length does not fit.
void attend(const Attention& problem, Parallel& parallel);

}  // namespace spillway::cpu
