// The work on whole rows between a decoder's products.
#pragma once

#include "cuda/runtime/runtime.h"
#include "problems/rows.h"

namespace spillway::cuda {

void run(const ResidualNorm& problem, Stream stream);
void run(const StreamMix& problem, Stream stream);
void run(const BlockConv& problem, Stream stream);
void run(const NormGate& problem, Stream stream);
void run(const Rotations& problem, Stream stream);
void run(const TurnBack& problem, Stream stream);
void run(const RouteScores& problem, Stream stream);

}  // namespace spillway::cuda
