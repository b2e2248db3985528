// Sigmoid routing with a bias for each expert, limited to the best groups of experts.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

// An expert's weight is the sigmoid of its logit, and its score that plus its bias. A group's score is the
// sum of its `summed` best. Ties go to the lower number.
struct GroupRouting {
  int top_k, groups, top_groups, summed;
  float sentinel;
  int rows, experts;
  const void* logits;  // [rows, experts], like the outputs; it may be `weights`
  DType type;
  const float* bias;
  // The logarithm of each chosen expert's weight, and `sentinel` for the others, in `type`. Where this is
  // null, nothing is chosen, and the next two are written.
  void* log_scores;
  float *selection_scores, *weights;
};

void route_groups(const GroupRouting& problem, Stream stream);

}  // namespace spillway::cuda
