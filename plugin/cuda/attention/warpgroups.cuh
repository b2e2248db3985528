// Prefill with Hopper's warpgroup instructions. Each of two warpgroups has 64 rows. While the Tensor Cores
// add one tile's values to the output, the warps turn the next tile's scores into weights.
#pragma once

#include "cuda/attention/share.cuh"
#include "cuda/warpgroup_mma.cuh"

namespace spillway::cuda {

template <int kHeadDim>
struct WarpgroupTiles {
  static constexpr int kThreads = 8 * kWarp, kBlocksPerMultiprocessor = 1;
  static constexpr int kDim = kHeadDim, kRows = 128, kKeys = kDim > 128 ? 64 : 128, kMinSplitTiles = 2;
  static constexpr bool kDecode = false;
  static constexpr int kSharedBytes = kSwizzleAlignment + (kRows + 4 * kKeys) * kDim * sizeof(__half);
};

// A matrix as slabs of 64 columns, each an operand of `warpgroup_mma`.
template <class T, int kRows>
struct SlabTile {
  static constexpr int kSlabBytes = kRows * kSwizzledRowBytes;

  uint8_t* data;

  __device__ T* at(unsigned row, unsigned column) const {
    return reinterpret_cast<T*>(data + column / 64 * kSlabBytes + swizzled(row, column % 64 / kChunk));
  }
  __device__ uint32_t chunk(int row, int slab) const {
    return (shared_address(data) + slab * kSlabBytes + row * kSwizzledRowBytes) / 16;
  }
};

template <class T, class Tiles>
__device__ __forceinline__ void attend_by_warpgroups(const Attention& p, const Partials& partials) {
  constexpr int kKeys = Tiles::kKeys, kDim = Tiles::kDim;
  using Slot = SlabTile<T, kKeys>;
  using Copy = Share<T, Tiles>::Copy;
  extern __shared__ uint4 shared[];
  uint8_t* const memory = reinterpret_cast<uint8_t*>(shared) + -shared_address(shared) % kSwizzleAlignment;
  const SlabTile<T, Tiles::kRows> queries{memory};
  const auto slot = [&](int tile, bool values) {
    return Slot{memory + (Tiles::kRows + ((tile & 1) * 2 + values) * kKeys) * kDim * int{sizeof(T)}};
  };
  const int warp_row = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) * 16;

  await_previous();
  const Share<T, Tiles> share(p);
  share.report_misfits();
  if (share.rows <= 0) return;
  const int begin = share.keys.begin, tiles = ceil_div(share.keys.end - begin, kKeys);

  AttentionRows<T, kDim, 1, kKeys, kDim> rows;
  uint32_t weights[kKeys / 16][1][4];
  share.start(rows, warp_row);

  // Step i scores tile i, and adds the values of tile i - 1. All warps have then ended the step before.
  const auto arrive = [&](int step, bool keys, bool values) {
    await_copies<0>();
    if (keys) Copy::widen(p, slot(step, false));
    if (values) Copy::widen(p, slot(step - 1, true));
    show_to_warpgroup_mma();
    __syncthreads();
  };
  const auto fetch = [&](int step) {
#pragma unroll 1
    for (int values = 0; values < 1 + (step > 0); ++values)
      share.fetch(slot(step - values, values), begin + (step - values) * kKeys, values);
    commit_copies();
  };
  const auto score = [&](int tile) {
    rows.clear_scores();
    pin(rows.scores[0]);
#pragma unroll
    for (int slab = 0; slab < kDim / 64; ++slab)
      warpgroup_mma<T, kKeys>(rows.scores[0], queries.chunk(warp_row / 64 * 64, slab),
                              slot(tile, false).chunk(0, slab));
  };
  const auto accumulate = [&](int tile) {
    pin(rows.output[0]);
    begin_warpgroup_batch();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      warpgroup_mma_by_rows<T, kDim, Slot::kSlabBytes>(rows.output[0], weights[key / 16][0],
                                                       slot(tile, true).chunk(key, 0));
    end_warpgroup_batch();
  };
  const auto weigh = [&](int tile) {
    pin(rows.scores[0]);
    rows.weigh(share.adjust(rows, warp_row, begin + tile * kKeys));
  };
  const auto keep_weights = [&] {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) rows.pack_weights(key, weights[key / 16]);
  };

  if (tiles > 0) {
    share.fetch_queries(queries);
    fetch(0);
    arrive(0, true, false);
    score(0);
    fetch(1);
    await_warpgroup_mma<0>();
    weigh(0);
    keep_weights();
#pragma unroll 1
    for (int step = 1; step < tiles; ++step) {
      arrive(step, true, true);
      score(step);
      accumulate(step - 1);
      fetch(step + 1);
      await_warpgroup_mma<1>();
      weigh(step);
      // The sums are never negative. Asking keeps the compiler from moving the wait ahead of the weights.
      if (__any_sync(kAllLanes,
                     rows.decays[0] * rows.decays[1] != 1 || rows.softmax[0].sum + rows.softmax[1].sum < 0)) {
        finish_warpgroup_mma(rows.output[0]);
        rows.decay();
      }
      finish_warpgroup_mma(rows.output[0]);
      keep_weights();
    }
    arrive(tiles, false, true);
    accumulate(tiles - 1);
    finish_warpgroup_mma(rows.output[0]);
  }
  share.write(rows, warp_row, 0, partials);
}

// Its bound on threads tells the host whether it was compiled with the instructions.
template <class T, class Tiles>
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(Tiles::kThreads, 1)
    attend_with_warpgroups_kernel(const __grid_constant__ Attention p,
                                  const __grid_constant__ Partials partials) {
  attend_by_warpgroups<T, Tiles>(p, partials);
}
#else
__global__ void __launch_bounds__(kWarp)
    attend_with_warpgroups_kernel(const __grid_constant__ Attention, const __grid_constant__ Partials) {
}
#endif

}  // namespace spillway::cuda
