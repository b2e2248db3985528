// A router's scores straight from the float32 residual stream, so that no rounding of its norm swaps two
// experts.
#pragma once

#include "cuda/runtime/runtime.h"
#include "formats/experts.h"

namespace spillway::cuda {

// scores = RMS norm(residual) * weights^T + bias
struct RouterScores {
  Bank weights;
  const float *residual, *norm_weight;  // [rows, weights.columns] and [weights.columns]
  float* scores;                        // [rows, weights.rows]
  int rows;
  float epsilon;
};

// For the rows of a step, and weights that are not quantized.
bool can_score(const RouterScores& problem);
void score(const RouterScores& problem, Stream stream);

}  // namespace spillway::cuda
