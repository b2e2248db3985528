// Tensor Core instructions and asynchronous copies into shared memory, from sm_80 on.
#pragma once

#include <type_traits>

#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {

// Two values of a half type in one register, `low` first in memory.
template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// c[16, 8] += a[16, k] * b[k, 8] across a warp; k is 16 for the half types and 8 for float, taken as TF32.
// Lane 4g + t holds in `a` words t and t + 4 of rows g and g + 8, ordered (g, t), (g + 8, t), (g, t + 4),
// (g + 8, t + 4); in `b` words t and t + 4 of column g; in `c` columns 2t and 2t + 1 of row g, then of g + 8.
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define SPILLWAY_MMA(shape, type)                                            \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    SPILLWAY_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    SPILLWAY_MMA("m16n8k16", "bf16");
  } else {
    SPILLWAY_MMA("m16n8k8", "tf32");
  }
#undef SPILLWAY_MMA
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying `bytes` (0 to 16) from global memory and fills the rest of the 16 with zeros.
// Both addresses are aligned to 16.
__device__ __forceinline__ void copy_async(void* shared, const void* global, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(bytes)
               : "memory");
}

// The same if `wanted`, without a branch.
__device__ __forceinline__ void copy_async_if(bool wanted, void* shared, const void* global, int bytes = 16) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(int(wanted))
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed batches are unfinished.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace spillway::cuda
