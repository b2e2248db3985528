// Attention in float32, on Tensor Cores.
#pragma once

#include "cuda/attention/attention.h"

namespace spillway::cuda {

inline constexpr int kMaxFloatHeadSize = 128;

// As attend(), for a padded batch whose keys and values are all in `present`, with no rotation, norm, sink or
// pages. Without `tf32`, each product is three of TF32 parts, which is about as exact as float32.
void attend_in_float(const Attention& problem, bool tf32, Stream stream);

}  // namespace spillway::cuda
