// The work on whole rows between a decoder's products, in float32.
#pragma once

#include "base/parallel.h"
#include "problems/rows.h"

namespace spillway::cpu {

void run(const ResidualNorm& problem, Parallel& parallel);
void run(const NormGate& problem, Parallel& parallel);
void run(const Rotations& problem, Parallel& parallel);

float sum_of_squares(const float* values, int count);

}  // namespace spillway::cpu
