// The product of a few rows with a float matrix of few outputs, such as a router. The general product gives a
// block 16 outputs, which would leave most of the GPU idle.
#pragma once

#include "cuda/product/packed.h"

namespace spillway::cuda {

bool is_narrow(const PackedMatMul& problem);
void multiply_narrow(const PackedMatMul& problem, Stream stream);

}  // namespace spillway::cuda
