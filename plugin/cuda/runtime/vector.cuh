// Moving several elements with one instruction, and grids of one thread an item.
#pragma once

#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {

inline constexpr int kVectorBytes = 16;

template <class T, int kSize = kVectorBytes / sizeof(T)>
struct alignas(sizeof(T) * kSize) Vector {
  T at[kSize];
};

template <int kSize, class T>
__device__ __forceinline__ Vector<T, kSize> load_vector(const T* from) {
  return *reinterpret_cast<const Vector<T, kSize>*>(from);
}

template <class T, int kSize>
__device__ __forceinline__ void store_vector(T* to, Vector<T, kSize> value) {
  *reinterpret_cast<Vector<T, kSize>*>(to) = value;
}

template <class... T>
SPILLWAY_SHARED bool vector_aligned(const T*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kVectorBytes == 0;
}

template <class... T>
void require_vector_aligned(const T*... tensors) {
  require(vector_aligned(tensors...), "every tensor must be aligned to ", kVectorBytes, " bytes");
}

// Only a hint, so it may come before await_previous().
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

inline Grid thread_per_item(int64_t items) {
  constexpr int kThreads = 256;
  return {narrow<int>(ceil_div(items, kThreads), "the number of thread blocks"), kThreads};
}

__device__ __forceinline__ int64_t thread_item() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace spillway::cuda
