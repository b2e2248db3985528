// The work on whole rows between a decoder's products, in float32.
#pragma once

#include "base/parallel.h"
#include "problems/rows.h"

namespace spillway::cpu {

void run(const ResidualNorm& problem, Parallel& parallel);
void run(const StreamMix& problem, Parallel& parallel);
void run(const BlockConv& problem, Parallel& parallel);
void run(const NormGate& problem, Parallel& parallel);
void run(const Rotations& problem, Parallel& parallel);
void run(const TurnBack& problem, Parallel& parallel);
void run(const RouteScores& problem, Parallel& parallel);

inline const float* floats(const void* data) { return static_cast<const float*>(data); }

float sum_of_squares(const float* values, int count);
// An RMS norm, which may work in place.
void normalize(const float* from, const float* weight, int size, float epsilon, float* to);
// Turns element i with element i + pairs, or if `interleaved`, neighbours.
void rotate(const float* cosines, const float* sines, int pairs, bool interleaved, float* values);

}  // namespace spillway::cpu
