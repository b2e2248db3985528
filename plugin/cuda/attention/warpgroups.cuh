// Prefill with Hopper's warpgroup instructions. One warpgroup copies tiles into a ring, and two others have
// 64 rows each. Those take turns: while the Tensor Cores work for one, the other turns scores into weights.
//
// Blocks are persistent: each takes share after share, and copies the start of one during the end of the
// last.
#pragma once

#include "cuda/attention/tile_ring.cuh"

namespace spillway::cuda {

template <int kHeadDim>
struct WarpgroupTiles {
  static constexpr int kThreads = kWarpgroup, kBlockThreads = 3 * kWarpgroup, kBlocksPerMultiprocessor = 1;
  static constexpr int kDim = kHeadDim, kRows = 128, kKeys = kDim > 128 ? 64 : 128, kMinSplitTiles = 1;
  static constexpr int kQuerySlots = kDim > 128 ? 1 : 2, kSlots = kDim > 128 ? 4 : 5;
  static constexpr int kSharedBytes =
      kSwizzleAlignment + (kQuerySlots * kRows + kSlots * kKeys) * kDim * sizeof(__half);
};

// The shares of a launch, numbered so that those with the most keys come first. A block starts with the one
// of its own number.
struct ShareQueue {
  unsigned per_entry, entries;
  unsigned* taken;  // counts the further ones from 0; null if each share has a block

  __device__ bool has(unsigned number) const { return number < per_entry * entries; }
  __device__ ShareIndex operator[](unsigned number) const {
    return {number / entries, per_entry, number % entries};
  }
  __device__ unsigned take() const { return gridDim.x + (taken ? atomicAdd(taken, 1) : 0); }
};

// Tells the multiplying warpgroups which share is next. They release it when they are done with its queries.
template <int kSlots>
struct ShareHandover : Handover<kSlots> {
  unsigned numbers[2 * kSlots];  // one is written before there is room for its share

  __device__ unsigned& number(unsigned share) { return numbers[share % (2 * kSlots)]; }
};

template <class T, class Tiles>
__device__ __forceinline__ void attend_to_tiles(const Share<T, Tiles>& share, const TileRing<T, Tiles>& ring,
                                                Progress done, int tiles, int warp_row,
                                                const Partials& partials) {
  constexpr int kKeys = Tiles::kKeys, kDim = Tiles::kDim;
  const int group = warp_row / 64;
  AttentionRows<T, kDim, 1, kKeys, kDim> rows;
  uint32_t weights[kKeys / 16][1][4];
  share.start(rows, warp_row);

  const auto keys_of = [&](int tile) { return done.items + 2 * tile; };
  const auto values_of = [&](int tile) { return keys_of(tile) + 1; };
  const auto await_turn = [&] { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); };
  const auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); };
  const auto score = [&](int tile) {
    pin(rows.scores[0]);
#pragma unroll
    for (int slab = 0; slab < kDim / 64; ++slab)
      warpgroup_mma<T, kKeys>(rows.scores[0], ring.queries(done.shares).chunk(group * 64, slab),
                              ring[keys_of(tile)].chunk(0, slab));
  };
  const auto accumulate = [&](int tile) {
    pin(rows.output[0]);
    begin_warpgroup_batch();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      warpgroup_mma_by_rows<T, kDim, SlabTile<T, kKeys>::kSlabBytes>(rows.output[0], weights[key / 16][0],
                                                                     ring[values_of(tile)].chunk(key, 0));
    end_warpgroup_batch();
  };
  const auto weigh = [&](int tile) {
    finish_warpgroup_mma(rows.scores[0]);
    pin(rows.output[0]);
    ring.release(keys_of(tile));
    if (tile > 0) ring.release(values_of(tile - 1));
    rows.weigh(share.adjust(rows, warp_row, share.keys.begin + tile * kKeys));
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) rows.pack_weights(key, weights[key / 16]);
    rows.clear_scores();
  };

  if (tiles > 0) {
    if (group == 1 && tiles > 1) pass_turn();
    rows.clear_scores();
    ring.await(keys_of(0));
    score(0);
    weigh(0);
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      ring.await(values_of(tile - 1)), ring.await(keys_of(tile));
      await_turn();
      accumulate(tile - 1);
      score(tile);
      if (group == 0 || tile + 1 < tiles) pass_turn();
      weigh(tile);
      if (__any_sync(kAllLanes, rows.decays[0] * rows.decays[1] != 1)) rows.decay();
    }
    ring.await(values_of(tiles - 1));
    accumulate(tiles - 1);
    finish_warpgroup_mma(rows.output[0]);
    ring.release(values_of(tiles - 1));
  }
  share.write(rows, warp_row, 0, partials);
}

template <class T, class Tiles>
__device__ __forceinline__ void copy_shares(const Attention& p, const ShareQueue& queue,
                                            ShareHandover<Tiles::kQuerySlots>& handover,
                                            const TileRing<T, Tiles>& ring) {
  for (Progress done;; ++done.shares) {
    if (threadIdx.x == 0) handover.number(done.shares) = done.shares == 0 ? blockIdx.x : queue.take();
    asm volatile("bar.sync 3, 128;" ::: "memory");
    const unsigned number = handover.number(done.shares);
    handover.await_room(done.shares);
    handover.publish(done.shares);
    if (!queue.has(number)) return;
    const Share<T, Tiles> share(p, queue[number]);
    share.report_misfits();
    copy_tiles(p, share, ring, done);
    done.items += 2 * share.tiles();
  }
}

template <class T, class Tiles>
__device__ __forceinline__ void attend_to_shares(const Attention& p, const ShareQueue& queue,
                                                 ShareHandover<Tiles::kQuerySlots>& handover,
                                                 const TileRing<T, Tiles>& ring, int warp_row,
                                                 const Partials& partials) {
  for (Progress done;; ++done.shares) {
    handover.await(done.shares);
    // The shuffles tell the compiler that all lanes agree.
    const unsigned number = __shfl_sync(kAllLanes, handover.number(done.shares), 0);
    if (!queue.has(number)) return;
    Share<T, Tiles> share(p, queue[number]);
    const int tiles = __shfl_sync(kAllLanes, share.tiles(), 0);
    if (share.rows > 0) {
      share.survey_pages();
      attend_to_tiles(share, ring, done, tiles, warp_row, partials);
    }
    done.items += 2 * tiles;
    handover.release(done.shares);
  }
}

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kBlockThreads, 1)
    attend_with_warpgroups_kernel(const __grid_constant__ Attention p,
                                  const __grid_constant__ Partials partials, const ShareQueue queue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ ShareHandover<Tiles::kQuerySlots> handover;
  handover.prepare();
  const TileRing<T, Tiles> ring;  // which waits for the whole block
  const int warp_row = (__shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - 4) * 16;
  await_previous();
  if (warp_row < 0) {
    give_up_registers();
    copy_shares(p, queue, handover, ring);
  } else {
    take_registers();
    attend_to_shares(p, queue, handover, ring, warp_row, partials);
  }
#endif
}

}  // namespace spillway::cuda
