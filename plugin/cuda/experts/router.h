// A norm of the residual stream and a router's scores, in one launch. The scores come from the float32 sum,
// so that no rounding of the norm swaps two experts.
#pragma once

#include "cuda/norm/rows.h"
#include "formats/experts.h"

namespace spillway::cuda {

// scores = the norm * weights^T + bias
struct RouterScores {
  ResidualNorm norm;  // of one stream, and without `branch_weight`
  Bank weights;
  float* scores;  // [norm.rows, weights.rows]
};

// For the rows of a step, and weights that are not quantized.
bool can_score(const RouterScores& problem);
void score(const RouterScores& problem, Stream stream);

}  // namespace spillway::cuda
