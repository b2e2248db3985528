// The product for many routes a task, on Tensor Cores. Weights go from global memory to registers, where
// they are decoded and rounded: lane 4g + t takes whole groups of rows g and g + 8, and reads activations in
// the same order. Only activations pass through shared memory. Where there are warpgroup
// instructions, this serves only float32.
#pragma once

#include <algorithm>

#include "cuda/product/operands.cuh"
#include "cuda/product/outputs.cuh"

namespace spillway::cuda {

template <class F, class T>
struct ManyRows {
  static constexpr int kWarps = kTileWarps, kThreads = kWarps * kWarp;
  static constexpr int kRoutes = many_rows(kTypeOf<T>);
  static constexpr int kBatch = 32;  // routes are computed or skipped this many at a time
  static constexpr int kGroupChunks = kGroup * sizeof(T) / 16;  // chunks are 16 bytes
  static constexpr int kChunks = 4 * kGroupChunks;              // a step takes four groups of each route
  static constexpr int kStageChunks = kRoutes * kChunks;
  static constexpr int kSharedBytes = std::max(2 * kStageChunks * 16, SumTable<F, T, kWarps>::bytes(kRoutes));
  static_assert(kSharedBytes + kRoutes * (sizeof(int) + sizeof(void*)) <= 99 << 10);

  // Eight lanes read one chunk from each group of two routes; this spreads them over all banks.
  __device__ static int place(int route, int chunk) {
    return route * kChunks + (chunk ^ (chunk / 8 * 2) ^ (route % 2));
  }
};

template <class F, class T>
__device__ __forceinline__ void multiply_by_warps(const Product& p) {
  using M = ManyRows<F, T>;
  extern __shared__ __align__(16) uint4 stages[];
  __shared__ int routes[M::kRoutes];
  __shared__ const uint4* inputs[M::kRoutes];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, g = lane / 4, t = lane % 4;
  const int outputs = M::kWarps * outputs_per_warp(p), first_row = blockIdx.x * outputs;
  const int groups = p.bank.columns / kGroup;

  await_previous();
  const Tile tile(p, M::kRoutes);
  if (tile.count == 0) return;
  if (threadIdx.x < M::kRoutes) {  // spare places repeat the last route
    const int route = routes[threadIdx.x] = tile.route(p, min(threadIdx.x, tile.count - 1));
    inputs[threadIdx.x] = reinterpret_cast<const uint4*>(static_cast<const T*>(p.input) +
                                                         int64_t{route / p.routes_per_row} * p.input_pitch);
  }
  __syncthreads();

  const int padded = round_up(tile.count, M::kBatch);
  const auto fetch = [&](int first_group, uint4* stage) {
    const int chunk = threadIdx.x % M::kChunks, from = first_group * M::kGroupChunks + chunk;
    const bool inside = from < groups * M::kGroupChunks;
    for (int route = threadIdx.x / M::kChunks; route < padded; route += M::kThreads / M::kChunks) {
      copy_async(stage + M::place(route, chunk), inputs[route] + (inside ? from : 0), inside ? 16 : 0);
    }
    commit_copies();
  };
  fetch(0, stages);

  const int warp_row = first_row + warp * outputs_per_warp(p);
  const WeightRow<F> rows[2] = {tile.row<F>(p, warp_row, g), tile.row<F>(p, warp_row, g + 8)};
  float sums[M::kRoutes / 8][4] = {};
  for (int first = 0, stage = 0; first < groups; first += 4, stage ^= 1) {
    const int ahead = min(first + 8 + t, groups - 1) * kGroup / F::kElements * F::kBytes;
    for (const WeightRow<F>& row : rows) prefetch(row.codes + place_in_row<F>(ahead));
    const int group = min(first + t, groups - 1);
    const auto upper = read_group(p, rows[0], group), lower = read_group(p, rows[1], group);
    await_copies<0>();
    __syncthreads();
    if (first + 4 < groups) fetch(first + 4, stages + (stage ^ 1) * M::kStageChunks);
#pragma unroll
    for (int chunk = 0; chunk < M::kGroupChunks; ++chunk) {
      const Operands weights = rounded_operands<F, T>(upper, lower, 4 * chunk);
      const uint4* x = stages + stage * M::kStageChunks + M::place(g, t * M::kGroupChunks + chunk);
#pragma unroll
      for (int batch = 0; batch < M::kRoutes; batch += M::kBatch) {
        if (batch >= padded) break;
#pragma unroll
        for (int route = batch; route < batch + M::kBatch; route += 8) {
          weights.accumulate<T>(sums[route / 8], x[route * M::kChunks]);
        }
      }
    }
  }

  SumTable<F, T, M::kWarps> table(p, tile, routes, first_row, stages);
  table.store(sums);
  table.write();
}

template <class F, class T>
__global__ void __launch_bounds__(ManyRows<F, T>::kThreads, F::kBytes == 4 ? 1 : 2)
    many_rows_kernel(const __grid_constant__ Product p) {
  if constexpr (!kHasWarpgroups || sizeof(T) == 4) multiply_by_warps<F, T>(p);
}

}  // namespace spillway::cuda
