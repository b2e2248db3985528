#include "cuda/experts/journal.h"
#include "cuda/experts/router.h"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kPiece = 8;  // of a row, that a thread has

// A block scores kExperts experts for kRows rows. Its weights are in registers before the previous kernel
// ends.
template <class W, int kExperts, int kRows>
__global__ void __launch_bounds__(kMaxRowThreads) router_kernel(const __grid_constant__ RouterScores p) {
  // Each warp's part of each row's products, and last, of its squares.
  __shared__ float parts[kRows][kExperts + 1][kMaxRowThreads / kWarp];
  const Bank& bank = p.weights;
  const int column = threadIdx.x * kPiece, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int first_expert = blockIdx.x * kExperts, first_row = blockIdx.y * kRows;
  const auto load = [&]<class E>(const E* matrix, int row) {
    return column < bank.columns ? Loaded<E, kPiece>(matrix + row * bank.columns + column)
                                 : Loaded<E, kPiece>{};
  };

  float weights[kExperts][kPiece];
  const auto scales = load(p.norm_weight, 0);
  for (int e = 0; e < kExperts; ++e) {
    const auto own =
        load(reinterpret_cast<const W*>(bank.planes[kCodes].data), min(first_expert + e, bank.rows - 1));
    for (int i = 0; i < kPiece; ++i) weights[e][i] = own[i] * scales[i];
  }
  const int own_row = threadIdx.x / kExperts,
            own_expert = min(first_expert + threadIdx.x % kExperts, bank.rows - 1);
  const float bias = bank.bias_of(0, own_expert);
  await_previous();

  Loaded<float, kPiece> inputs[kRows];
  for (int r = 0; r < kRows; ++r) inputs[r] = load(p.residual, min(first_row + r, p.rows - 1));
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int e = 0; e <= kExperts; ++e) {
      float sum = 0;
      for (int i = 0; i < kPiece; ++i)
        sum = fmaf(inputs[r][i], e < kExperts ? weights[e % kExperts][i] : inputs[r][i], sum);
      sum = warp_sum(sum);
      if (lane == 0) parts[r][e][warp] = sum;
    }
  }
  __syncthreads();

  if (own_row >= kRows || first_row + own_row >= p.rows) return;
  float product = 0, squares = 0;
#pragma unroll 8
  for (int i = 0; i < blockDim.x / kWarp; ++i) {
    product += parts[own_row][own_expert - first_expert][i];
    squares += parts[own_row][kExperts][i];
  }
  p.scores[(first_row + own_row) * bank.rows + own_expert] =
      fmaf(product, rsqrtf(__fdividef(squares, bank.columns) + p.epsilon), bias);
}

template <int kExperts, int kRows>
void score_in_tiles(const RouterScores& p, Stream stream) {
  const Grid grid{dim3(ceil_div(p.weights.rows, kExperts), ceil_div(p.rows, kRows)),
                  dim3(round_up(p.weights.columns / kPiece, kWarp))};
  visit_float(float_type(p.weights.format),
              [&]<class W>(W) { launch(router_kernel<W, kExperts, kRows>, grid, stream, p); });
}

}  // namespace

bool can_score(const RouterScores& p) {
  return is_float(float_type(p.weights.format)) && p.rows <= kStepRows &&
         p.weights.columns <= kMaxRowThreads * kPiece &&
         vector_aligned(p.weights.planes[kCodes].data, p.residual, p.norm_weight);
}

void score(const RouterScores& p, Stream stream) {
  p.rows <= 2 ? score_in_tiles<1, 1>(p, stream) : score_in_tiles<2, 4>(p, stream);
}

}  // namespace spillway::cuda
