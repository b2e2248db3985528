// What a block of a product kernel works on: a task's routes, and 16 weight rows a warp.
#pragma once

#include "cuda/product/plan.h"
#include "cuda/runtime/mma.cuh"

namespace spillway::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWarpgroups = true;
#else
inline constexpr bool kHasWarpgroups = false;
#endif

// Tells the compiler that all lanes hold one value, which it can then keep out of their registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Tells the compiler to keep a value in a register. It would read the special registers again at each use.
__device__ __forceinline__ unsigned kept(unsigned value) { return __shfl_xor_sync(kAllLanes, value, 0); }

// The block's dynamic shared memory, which must have room for what aligning it skips.
template <int kAlignment>
__device__ __forceinline__ uint8_t* shared_memory() {
  extern __shared__ __align__(128) uint8_t memory[];
  const unsigned start = round_up(shared_address(memory), unsigned{kAlignment});
  return static_cast<uint8_t*>(
      __builtin_assume_aligned(__cvta_shared_to_generic(uniform(start)), kAlignment));
}

// How a kernel for few rows begins and ends. In between, it waits for what it lacks when it needs that.
__device__ __forceinline__ void begin_product(const Product& p) {
  if (p.pending == Product::Pending::anything) await_previous();
  if (p.pending == Product::Pending::nothing) admit_next();
}

// The next kernel takes the end of this one to mean that the previous one has ended too.
__device__ __forceinline__ void end_product() {
  if (blockIdx.x == 0 && blockIdx.y == 0) await_previous();
}

// Where the parts of one weight row start. Only planar formats have more than codes.
template <class F>
struct WeightRow {
  const uint8_t *codes, *scales, *zeros;
  int zero_skew;  // in bits, of packed zero points
};

// A task as one block sees it.
struct Tile {
  uintptr_t slot;
  int expert, first, count, cpu_rows;
  bool missed;

  __device__ Tile(const Product& p, int capacity) {
    if (p.tasks) {
      const Task& task = p.tasks[blockIdx.y];
      slot = reinterpret_cast<uintptr_t>(task.slot);
      expert = task.expert, first = task.first, count = uniform(task.count), missed = uniform(task.missed);
      if (p.wanted == (missed ? Product::Tasks::hits : Product::Tasks::misses)) count = 0;
      cpu_rows = uniform(p.projection == kDown ? task.cpu_outer : task.cpu_inner);
    } else {
      const unsigned own = p.heads == 1 ? blockIdx.y : blockIdx.y / p.heads,
                     head = blockIdx.y - own * p.heads;
      slot = head * p.head_bytes;
      first = own * capacity * p.heads + head, count = min(capacity, p.rows - int(own) * capacity);
      expert = cpu_rows = 0, missed = false;
    }
  }

  __device__ int route(const Product& p, int i) const {
    return p.sorted_routes ? p.sorted_routes[first + i] : first + i * p.heads;
  }

  // Row `i` of the 16 of the warp whose outputs start at `first_row`. Rows past the end repeat the last.
  template <class F>
  __device__ WeightRow<F> row(const Product& p, int first_row, int i) const {
    const bool is_up = p.epilogue == Product::Epilogue::pair && i >= 8;
    const auto part = [&](Part which) {
      return reinterpret_cast<const uint8_t*>(slot + (is_up ? p.up_places[which] : p.places[which]));
    };
    Packing bank = p.bank;
    bank.first = is_up ? p.up.first : bank.first;
    const int index = min(first_row + (is_up ? i - 8 : i), bank.rows - 1);
    WeightRow<F> found{part(kCodes) + bank.row_offset<F>(index)};
    if constexpr (kIsPlanar<F>) {
      const int64_t scales = bank.scale_index(index, 0) * p.scale_bytes;
      const int64_t bit =
          bank.scaling.zeros == Scaling::Zeros::packed ? bank.zero_bit(index, 0, 0) : 8 * scales;
      found.scales = part(kScales) + scales, found.zeros = part(kZeros) + (bit >> 3),
      found.zero_skew = bit & 7;
    }
    return found;
  }
};

}  // namespace spillway::cuda
