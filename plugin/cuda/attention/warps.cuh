// Attention for many rows without warpgroup instructions, as in FlashAttention-2: the warps divide the rows,
// and each multiplies for itself. place_kernel has run.
#pragma once

#include "cuda/attention/share.cuh"

namespace spillway::cuda {

// Heads are padded with zeros to kDim.
template <int kHeadDim>
struct WarpTiles {
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp, kBlockThreads = kThreads;
  static constexpr int kDim = kHeadDim, kStack = kDim > 128 ? 1 : 2, kRows = kWarps * kStack * 16;
  static constexpr int kKeys = std::min(64, 8192 / kDim), kMinSplitTiles = 4, kBlocksPerMultiprocessor = 2;
  static constexpr int kSharedBytes = (kRows + 2 * kKeys) * SharedTile<__half, kDim>::kPitch * sizeof(__half);
  static_assert(kSharedBytes <= 99 << 10);
};

template <class T, class Tiles>
__device__ __forceinline__ void attend_by_warps(const Attention& p, const Partials& partials) {
  constexpr int kKeys = Tiles::kKeys;
  extern __shared__ uint4 shared[];
  const SharedTile<T, Tiles::kDim> queries{reinterpret_cast<T*>(shared)};
  const auto keys = queries.from(Tiles::kRows), values = keys.from(kKeys);
  const int warp_row = threadIdx.x / kWarp * Tiles::kStack * 16;

  await_previous();
  const Share<T, Tiles> share(p);
  share.report_misfits();
  if (share.rows <= 0) return;
  const int begin = share.keys.begin, end = share.keys.end;

  // Keys arrive while values are in use, and values while keys are.
  const auto fetch = [&](auto tile, int first_key, bool of_values) {
    share.fetch(tile, first_key, of_values);
    commit_copies();
  };
  const auto await = [&](auto tile) {
    await_copies<0>();
    Share<T, Tiles>::Copy::widen(p, tile);
    __syncthreads();
  };
  if (begin < end) share.fetch_queries(queries);
  fetch(keys, begin, false);

  AttentionRows<T, Tiles::kDim, Tiles::kStack, kKeys, Tiles::kDim> rows;
  share.start(rows, warp_row);
#pragma unroll 1
  for (int first_key = begin; first_key < end; first_key += kKeys) {
    await(keys);
    fetch(values, first_key, true);
    rows.score(queries.from(warp_row), keys);
    rows.weigh(share.adjust(rows, warp_row, first_key));
    rows.decay();
    await(values);
    fetch(keys, first_key + kKeys, false);
    rows.accumulate(values);
  }
  share.write(rows, warp_row, 0, partials);
}

template <class T, class Tiles>
__global__ void __maxnreg__(255)
    attend_with_warps_kernel(const __grid_constant__ Attention p, const __grid_constant__ Partials partials) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  attend_by_warps<T, Tiles>(p, partials);
#endif
}

}  // namespace spillway::cuda
