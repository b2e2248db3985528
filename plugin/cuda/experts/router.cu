#include "cuda/experts/journal.h"
#include "cuda/experts/router.h"
#include "cuda/norm/residual_sum.cuh"

namespace spillway::cuda {
namespace {

// A block scores kExperts experts for kRows rows, and a thread has one piece of each. The weights are in
// registers before the previous kernel ends. Every block forms its rows' sums, and the first also stores
// them.
template <class W, class Branch, int kExperts, int kRows>
__global__ void __launch_bounds__(kMaxRowThreads) router_kernel(const __grid_constant__ RouterScores p) {
  // Each warp's part of each row's products, and last, of its squares.
  __shared__ float parts[kRows][kExperts + 1][kMaxRowThreads / kWarp];
  const ResidualNorm& norm = p.norm;
  const Bank& bank = p.weights;
  const int column = threadIdx.x * kPiece, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int first_expert = blockIdx.x * kExperts, first_row = blockIdx.y * kRows;
  const bool has_piece = column < norm.width;
  const auto load = [&]<class E>(const E* matrix, int row) {
    return has_piece ? Loaded<E, kPiece>(matrix + row * norm.width + column) : Loaded<E, kPiece>{};
  };

  // 1. The weights, times those of the norm.
  float weights[kExperts][kPiece];
  const auto gains = load(norm.weight, 0);
  for (int e = 0; e < kExperts; ++e) {
    const auto own =
        load(reinterpret_cast<const W*>(bank.planes[kCodes].data), min(first_expert + e, bank.rows - 1));
    for (int i = 0; i < kPiece; ++i) weights[e][i] = own[i] * gains[i];
  }
  const int own_row = threadIdx.x / kExperts,
            own_expert = min(first_expert + threadIdx.x % kExperts, bank.rows - 1);
  const float bias = bank.bias_of(0, own_expert);
  await_previous();

  // 2. The sums, and each warp's part of their products.
  const auto sum_of = [&](int row) {
    return has_piece ? ResidualSum<Branch, false>(norm, row, row).at(column) : Piece{};
  };
  Piece sums[kRows];
  for (int r = 0; r < kRows; ++r) sums[r] = sum_of(min(first_row + r, norm.rows - 1));
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int e = 0; e <= kExperts; ++e) {
      float part = 0;
      for (int i = 0; i < kPiece; ++i)
        part = fmaf(sums[r].at[i], e < kExperts ? weights[e % kExperts][i] : sums[r].at[i], part);
      part = warp_sum(part);
      if (lane == 0) parts[r][e][warp] = part;
    }
  }
  __syncthreads();

  // 3. A thread for each score, and then the norm.
  const auto total = [&](int r, int e) {
    float sum = 0;
#pragma unroll 8
    for (int i = 0; i < blockDim.x / kWarp; ++i) sum += parts[r][e][i];
    return sum;
  };
  const auto factor_of = [&](int r) {
    return rsqrtf(__fdividef(total(r, kExperts), norm.width) + norm.epsilon);
  };
  if (own_row < kRows && first_row + own_row < norm.rows) {
    p.scores[(first_row + own_row) * bank.rows + own_expert] =
        fmaf(total(own_row, own_expert - first_expert), factor_of(own_row), bias);
  }
  if (blockIdx.x > 0 || !has_piece) return;
#pragma unroll 1
  for (int r = 0; r < kRows && first_row + r < norm.rows; ++r) {
    const Piece sum = kRows == 1 ? sums[0] : sum_of(first_row + r);  // registers cannot keep more
    const int at = (first_row + r) * norm.width + column;
    const float factor = factor_of(r);
    Piece normalized;
    for (int i = 0; i < kPiece; ++i) normalized.at[i] = sum.at[i] * factor * gains[i];
    norm.type == DType::f16 ? store_rounded(static_cast<__half*>(norm.normalized) + at, normalized)
                            : store_rounded(static_cast<__nv_bfloat16*>(norm.normalized) + at, normalized);
    store_vector(norm.sum + at, sum);
  }
}

template <int kExperts, int kRows>
void score_in_tiles(const RouterScores& p, Stream stream) {
  const Grid grid{dim3(ceil_div(p.weights.rows, kExperts), ceil_div(p.norm.rows, kRows)),
                  dim3(round_up(p.norm.width / kPiece, kWarp))};
  visit_float(float_type(p.weights.format), [&]<class W>(W) {
    visit_half(p.norm.branch_type, [&]<class Branch>(Branch) {
      launch(router_kernel<W, Branch, kExperts, kRows>, grid, stream, p);
    });
  });
}

}  // namespace

bool can_score(const RouterScores& p) {
  const ResidualNorm& norm = p.norm;
  return is_float(float_type(p.weights.format)) && norm.rows <= kStepRows &&
         norm.width <= kMaxRowThreads * kPiece &&
         vector_aligned(p.weights.planes[kCodes].data, norm.residual, norm.weight, norm.branch, norm.second,
                        norm.sum, norm.normalized);
}

void score(const RouterScores& p, Stream stream) {
  p.norm.rows <= 2 ? score_in_tiles<1, 1>(p, stream) : score_in_tiles<2, 4>(p, stream);
}

}  // namespace spillway::cuda
