// Attention for many rows of wide heads, latent or not, with Hopper's warpgroup instructions. One warpgroup
// copies tiles into a ring. Two others share 64 rows: each computes all their scores, and half the columns of
// their output. So neither waits for the other.
#pragma once

#include "cuda/attention/latent_inputs.cuh"
#include "cuda/attention/tile_ring.cuh"

namespace spillway::cuda {

template <bool kIsLatent>
struct WideWarpgroupTiles {
  static constexpr int kThreads = kWarpgroup, kBlockThreads = 3 * kWarpgroup, kBlocksPerMultiprocessor = 1;
  static constexpr int kDim = kIsLatent ? kMaxLatentSize : kMaxHeadSize, kRows = 64, kKeys = 32,
                       kMinSplitTiles = 2;
  static constexpr int kValueColumns = kMaxHeadSize / 2, kQuerySlots = 1, kSlots = 4;
  static constexpr int kItems = kIsLatent ? 1 : 2;  // of the ring for each tile: its keys, and any values
  static constexpr int kSharedBytes = kSwizzleAlignment + (kRows + kSlots * kKeys) * kDim * sizeof(__half);
};

template <class T, class Tiles>
__device__ __forceinline__ void attend_to_wide_tiles(const Share<T, Tiles>& share,
                                                     const TileRing<T, Tiles>& ring, int tiles, int warp,
                                                     const Partials& partials) {
  constexpr int kKeys = Tiles::kKeys, kColumns = Tiles::kValueColumns;
  const int warp_row = warp % 4 * 16, first_column = warp / 4 * kColumns;
  AttentionRows<T, Tiles::kDim, 1, kKeys, kColumns> rows;
  share.start(rows, warp_row);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const int keys = tile * Tiles::kItems, values = keys + Tiles::kItems - 1;
    ring.await(keys);
    rows.clear_scores();
    pin(rows.scores[0]);
#pragma unroll
    for (int slab = 0; slab < Tiles::kDim / 64; ++slab)
      warpgroup_mma<T, kKeys>(rows.scores[0], ring.queries(0).chunk(0, slab), ring[keys].chunk(0, slab));
    finish_warpgroup_mma(rows.scores[0]);
    if constexpr (Tiles::kItems > 1) ring.release(keys);

    rows.weigh(share.adjust(rows, warp_row, share.keys.begin + tile * kKeys));
    if (__any_sync(kAllLanes, rows.decays[0] * rows.decays[1] != 1)) rows.decay();
    uint32_t weights[kKeys / 16][1][4];
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) rows.pack_weights(key, weights[key / 16]);

    if constexpr (Tiles::kItems > 1) ring.await(values);
    pin(rows.output[0]);
    begin_warpgroup_batch();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      warpgroup_mma_by_rows<T, kColumns, SlabTile<T, kKeys>::kSlabBytes>(
          rows.output[0], weights[key / 16][0], ring[values].chunk(key, first_column / 64));
    end_warpgroup_batch();
    finish_warpgroup_mma(rows.output[0]);
    ring.release(values);
  }
  share.write(rows, warp_row, first_column, partials);
}

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kBlockThreads, 1)
    wide_warpgroups_kernel(const __grid_constant__ Attention p, const __grid_constant__ Partials partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const TileRing<T, Tiles> ring;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - 4;  // negative for those that copy
  await_previous();
  const Share<T, Tiles> share(p);
  share.report_misfits();
  if (share.rows <= 0) return;
  const int tiles = share.tiles();
  if (warp >= 0) {
    take_registers();
    attend_to_wide_tiles(share, ring, tiles, warp, partials);
  } else if constexpr (Tiles::kItems > 1) {
    give_up_registers();
    copy_tiles(p, share, ring, {});
  } else {
    give_up_registers();
    const LatentCopy<T, Tiles> copy(p, share);
    if (tiles > 0) copy.queries(ring.queries(0));
    ring.fill(
        0, tiles, [&](int tile) { copy.keys(ring[tile], share.keys.begin + tile * Tiles::kKeys); },
        [](int) {});
  }
#endif
}

}  // namespace spillway::cuda
