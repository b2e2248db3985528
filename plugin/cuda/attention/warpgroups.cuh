// Prefill with Hopper's warpgroup instructions. One warpgroup copies tiles into a ring, and two others have
// 64 rows each. Those take turns: while the Tensor Cores work for one, the other turns scores into weights.
#pragma once

#include "cuda/attention/share.cuh"
#include "cuda/product/barrier.cuh"
#include "cuda/runtime/warpgroup_mma.cuh"

namespace spillway::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;

template <int kHeadDim>
struct WarpgroupTiles {
  static constexpr int kThreads = kWarpgroup, kBlockThreads = 3 * kWarpgroup, kBlocksPerMultiprocessor = 1;
  static constexpr int kDim = kHeadDim, kRows = 128, kKeys = kDim > 128 ? 64 : 128, kMinSplitTiles = 1;
  static constexpr int kSlots = kDim > 128 ? 4 : 6;
  static constexpr int kSharedBytes = kSwizzleAlignment + (kRows + kSlots * kKeys) * kDim * sizeof(__half);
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

// Tiles of keys or values, numbered as items. The queries arrive with item 0.
template <class T, class Tiles>
class TileRing {
 public:
  __device__ TileRing() {
    if (threadIdx.x < kSlots) barriers()[threadIdx.x].prepare(4), barriers()[kSlots + threadIdx.x].prepare(8);
    __syncthreads();
  }

  __device__ SlabTile<T, Tiles::kRows> queries() const { return {memory_}; }
  __device__ SlabTile<T, Tiles::kKeys> operator[](unsigned item) const {
    return {memory_ + (Tiles::kRows + item % kSlots * Tiles::kKeys) * Tiles::kDim * int{sizeof(T)}};
  }

  // The copying warpgroup's loop. `fetch` starts an item's copies, and `finish` follows them. An item is
  // published once the next is on its way.
  template <class Fetch, class Finish>
  __device__ __forceinline__ void fill(int items, Fetch fetch, Finish finish) const {
#pragma unroll 1
    for (int item = 0; item <= items; ++item) {
      if (item < items) {
        await_room(item);
        fetch(item);
      }
      commit_copies();
      if (item == 0) continue;
      await_copies<1>();
      finish(item - 1);
      show_to_warpgroup_mma();
      publish(item - 1);
    }
  }

  // A whole warp makes these calls.
  __device__ void await(unsigned item) const { barriers()[item % kSlots].wait(item / kSlots); }
  __device__ void release(unsigned item) const { arrive(barriers()[kSlots + item % kSlots]); }

 private:
  static constexpr unsigned kSlots = Tiles::kSlots;

  __device__ void await_room(unsigned item) const {
    barriers()[kSlots + item % kSlots].wait(item / kSlots + 1);
  }
  __device__ void publish(unsigned item) const { arrive(barriers()[item % kSlots]); }
  __device__ static Barrier* barriers() {
    __shared__ Barrier all[2 * kSlots];
    return all;
  }
  __device__ static void arrive(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % kWarp == 0)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
  }
  __device__ static uint8_t* aligned_memory() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<uint8_t*>(shared) + -shared_address(shared) % kSwizzleAlignment;
  }

  uint8_t* const memory_ = aligned_memory();
};

// A block starts with 168 registers a thread. The copying warpgroup leaves some of its own to the other two.
__device__ __forceinline__ void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 72;"); }
__device__ __forceinline__ void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 216;"); }

// Item 2i is the i-th tile of keys, and item 2i + 1 its values.
template <class T, class Tiles>
__device__ __forceinline__ void copy_tiles(const Attention& p, const Share<T, Tiles>& share,
                                           const TileRing<T, Tiles>& ring, int items) {
  if (items == 0) return;
  share.fetch_queries(ring.queries());
  ring.fill(
      items, [&](int item) { share.fetch(ring[item], share.keys.begin + item / 2 * Tiles::kKeys, item % 2); },
      [&](int item) { Share<T, Tiles>::Copy::widen(p, ring[item]); });
}

template <class T, class Tiles>
__device__ __forceinline__ void attend_to_tiles(const Share<T, Tiles>& share, const TileRing<T, Tiles>& ring,
                                                int tiles, int warp_row, const Partials& partials) {
  constexpr int kKeys = Tiles::kKeys, kDim = Tiles::kDim;
  const int group = warp_row / 64;
  AttentionRows<T, kDim, 1, kKeys, kDim> rows;
  uint32_t weights[kKeys / 16][1][4];
  share.start(rows, warp_row);

  const auto await_turn = [&] { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); };
  const auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); };
  const auto score = [&](int tile) {
    pin(rows.scores[0]);
#pragma unroll
    for (int slab = 0; slab < kDim / 64; ++slab)
      warpgroup_mma<T, kKeys>(rows.scores[0], ring.queries().chunk(group * 64, slab),
                              ring[2 * tile].chunk(0, slab));
  };
  const auto accumulate = [&](int tile) {
    pin(rows.output[0]);
    begin_warpgroup_batch();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      warpgroup_mma_by_rows<T, kDim, SlabTile<T, kKeys>::kSlabBytes>(rows.output[0], weights[key / 16][0],
                                                                     ring[2 * tile + 1].chunk(key, 0));
    end_warpgroup_batch();
  };
  const auto weigh = [&](int tile) {
    finish_warpgroup_mma(rows.scores[0]);
    pin(rows.output[0]);
    ring.release(2 * tile);
    if (tile > 0) ring.release(2 * tile - 1);
    rows.weigh(share.adjust(rows, warp_row, share.keys.begin + tile * kKeys));
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) rows.pack_weights(key, weights[key / 16]);
    rows.clear_scores();
  };

  if (tiles > 0) {
    if (group == 1 && tiles > 1) pass_turn();
    rows.clear_scores();
    ring.await(0);
    score(0);
    weigh(0);
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      ring.await(2 * tile - 1), ring.await(2 * tile);
      await_turn();
      accumulate(tile - 1);
      score(tile);
      if (group == 0 || tile + 1 < tiles) pass_turn();
      weigh(tile);
      if (__any_sync(kAllLanes, rows.decays[0] * rows.decays[1] != 1)) rows.decay();
    }
    ring.await(2 * tiles - 1);
    accumulate(tiles - 1);
    finish_warpgroup_mma(rows.output[0]);
  }
  share.write(rows, warp_row, 0, partials);
}

template <class T, class Tiles>
__device__ __forceinline__ void attend_by_warpgroups(const Attention& p, const Partials& partials) {
  const TileRing<T, Tiles> ring;
  const int warp_row = (__shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - 4) * 16;
  await_previous();
  const Share<T, Tiles> share(p);
  share.report_misfits();
  if (share.rows <= 0) return;
  const int tiles = ceil_div(share.keys.end - share.keys.begin, Tiles::kKeys);
  if (warp_row < 0) {
    give_up_registers();
    copy_tiles(p, share, ring, 2 * tiles);
  } else {
    take_registers();
    attend_to_tiles(share, ring, tiles, warp_row, partials);
  }
}

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kBlockThreads, 1)
    attend_with_warpgroups_kernel(const __grid_constant__ Attention p,
                                  const __grid_constant__ Partials partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  attend_by_warpgroups<T, Tiles>(p, partials);
#endif
}

}  // namespace spillway::cuda
