// For the kernels in which one warpgroup copies tiles into shared memory, and two others multiply them.
#pragma once

#include "cuda/attention/share.cuh"
#include "cuda/product/barrier.cuh"
#include "cuda/runtime/warpgroup_mma.cuh"

namespace spillway::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;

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

// Hands numbered items from the copying warpgroup to the other two, through kSlots slots. A whole warp makes
// each call.
template <unsigned kSlots>
struct Handover {
  Barrier filled[kSlots], emptied[kSlots];

  __device__ void prepare() {
    if (threadIdx.x < kSlots) filled[threadIdx.x].prepare(4), emptied[threadIdx.x].prepare(8);
  }

  __device__ void await_room(unsigned item) { emptied[item % kSlots].wait(item / kSlots + 1); }
  __device__ void publish(unsigned item) { arrive(filled[item % kSlots]); }
  __device__ void await(unsigned item) { filled[item % kSlots].wait(item / kSlots); }
  __device__ void release(unsigned item) { arrive(emptied[item % kSlots]); }

 private:
  __device__ static void arrive(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % kWarp == 0)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
  }
};

// Tiles of keys or values, numbered as items. A share's queries arrive with its first item, in a slot of
// their own.
template <class T, class Tiles>
class TileRing {
 public:
  __device__ TileRing() {
    handover().prepare();
    __syncthreads();
  }

  __device__ SlabTile<T, Tiles::kRows> queries(unsigned share) const {
    return {rows_from(share % Tiles::kQuerySlots * Tiles::kRows)};
  }
  __device__ SlabTile<T, Tiles::kKeys> operator[](unsigned item) const {
    return {rows_from(Tiles::kQuerySlots * Tiles::kRows + item % Tiles::kSlots * Tiles::kKeys)};
  }

  // The copying warpgroup's loop. `fetch` starts an item's copies, and `finish` follows them. An item is
  // published once the next is on its way.
  template <class Fetch, class Finish>
  __device__ __forceinline__ void fill(unsigned first, unsigned end, Fetch fetch, Finish finish) const {
#pragma unroll 1
    for (unsigned item = first; item <= end; ++item) {
      if (item < end) {
        handover().await_room(item);
        fetch(item);
      }
      commit_copies();
      if (item == first) continue;
      await_copies<1>();
      finish(item - 1);
      show_to_warpgroup_mma();
      handover().publish(item - 1);
    }
  }

  // A whole warp makes these calls.
  __device__ void await(unsigned item) const { handover().await(item); }
  __device__ void release(unsigned item) const { handover().release(item); }

 private:
  __device__ static Handover<Tiles::kSlots>& handover() {
    __shared__ Handover<Tiles::kSlots> one;
    return one;
  }
  __device__ static uint8_t* aligned_memory() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<uint8_t*>(shared) + -shared_address(shared) % kSwizzleAlignment;
  }
  __device__ uint8_t* rows_from(unsigned row) const { return memory_ + row * Tiles::kDim * int{sizeof(T)}; }

  uint8_t* const memory_ = aligned_memory();
};

// A block starts with 168 registers a thread. The copying warpgroup leaves some of its own to the other two.
__device__ __forceinline__ void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 88;"); }
__device__ __forceinline__ void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 208;"); }

// How far a block has come: through so many shares, which had so many items.
struct Progress {
  unsigned shares = 0, items = 0;
};

// A share's items are a tile of keys, its values, the next tile of keys, and so on.
template <class T, class Tiles>
__device__ __forceinline__ void copy_tiles(const Attention& p, const Share<T, Tiles>& share,
                                           const TileRing<T, Tiles>& ring, Progress done) {
  if (share.tiles() == 0) return;
  const auto fetch = [&](unsigned item) {
    share.fetch(ring[item], share.keys.begin + (item - done.items) / 2 * Tiles::kKeys, item % 2);
  };
  const auto widen = [&](unsigned item) { Share<T, Tiles>::Copy::widen(p, ring[item]); };
  share.fetch_queries(ring.queries(done.shares));
  ring.fill(done.items, done.items + 2 * share.tiles(), fetch, widen);
}

}  // namespace spillway::cuda
