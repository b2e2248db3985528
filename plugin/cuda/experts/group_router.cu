#include "cuda/experts/group_router.h"

#include "cuda/runtime/launch.cuh"
#include "formats/experts.h"

namespace spillway::cuda {
namespace {

// How many of the values [first, first + count) come before value `own`.
__device__ int rank_among(const float* values, int first, int count, int own) {
  int rank = 0;
#pragma unroll 8
  for (int other = first; other < first + count; ++other)
    rank += values[other] > values[own] || (values[other] == values[own] && other < own);
  return rank;
}

// A block a row, and a thread an expert.
__global__ void __launch_bounds__(kMaxExperts) group_router_kernel(const GroupRouting p) {
  __shared__ float scores[kMaxExperts], best[kMaxExperts], group_scores[kMaxExperts];
  __shared__ bool open[kMaxExperts];
  await_previous();
  const int expert = threadIdx.x, size = p.experts / p.groups, first = expert / size * size;
  const int64_t at = int64_t{blockIdx.x} * p.experts + expert;
  const float weight = 1 / (1 + expf(-load_float(p.logits, p.type, at))), score = weight + p.bias[expert];
  if (!p.log_scores) {
    p.selection_scores[at] = score, p.weights[at] = weight;
    return;
  }

  scores[expert] = fmaxf(score, -INFINITY);  // NaN ranks last
  __syncthreads();
  best[first + rank_among(scores, first, size, expert)] = scores[expert];
  __syncthreads();
  if (expert < p.groups) {
    float sum = 0;
    for (int i = 0; i < min(p.summed, size); ++i) sum += best[expert * size + i];
    group_scores[expert] = fmaxf(sum, -INFINITY);
  }
  __syncthreads();
  if (expert < p.groups) open[expert] = rank_among(group_scores, 0, p.groups, expert) < p.top_groups;
  __syncthreads();
  int rank = 0;
  for (int group = 0; group < p.groups; ++group)
    rank += open[group] ? rank_among(scores, group * size, size, expert) : 0;
  const bool chosen = open[expert / size] && rank < p.top_k;
  store_float(p.log_scores, p.type, at, chosen ? logf(weight < 1e-20f ? 1e-20f : weight) : p.sentinel);
}

}  // namespace

void route_groups(const GroupRouting& problem, Stream stream) {
  launch(group_router_kernel, {dim3(problem.rows), dim3(problem.experts)}, stream, problem);
}

}  // namespace spillway::cuda
