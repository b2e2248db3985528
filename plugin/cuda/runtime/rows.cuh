// Grids in which blockDim.x threads share a row: part of a warp, or a whole block of several warps.
#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>

#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {

inline constexpr int kMaxRowThreads = 1024;

// A thread for each of a row's `items`, as far as a block reaches.
inline Grid threads_per_row(int64_t rows, int64_t items) {
  const unsigned wanted = std::clamp<int64_t>(items, 1, kMaxRowThreads);
  const int threads = wanted > kWarp ? round_up(wanted, kWarp) : std::bit_ceil(wanted);
  const int stacked = threads > kWarp ? 1 : 4 * kWarp / threads;
  return {narrow<int>(ceil_div(rows, stacked), "the number of thread blocks"), dim3(threads, stacked)};
}

// Threads past the last row may return before row_sum().
__device__ __forceinline__ int64_t thread_row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

// Every thread of the row gets the same total. Each call in one kernel needs its own `kCall`.
template <int kCall = 0, class T>
__device__ __forceinline__ T row_sum(T value) {
  if (blockDim.x <= kWarp) {
#pragma unroll 1
    for (int step = blockDim.x / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  }
  constexpr int kBatch = 8;
  __shared__ Vector<T, kBatch> of_warps[kWarp / kBatch];
  T* slots = reinterpret_cast<T*>(of_warps);
  const unsigned warps = blockDim.x / kWarp;
  if (threadIdx.x < kWarp && threadIdx.x >= warps) slots[threadIdx.x] = 0;
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  if (threadIdx.x % kWarp == 0) slots[threadIdx.x / kWarp] = value;
  __syncthreads();
  const auto add = [](const Vector<T, kBatch> v) {
    return ((v.at[0] + v.at[1]) + (v.at[2] + v.at[3])) + ((v.at[4] + v.at[5]) + (v.at[6] + v.at[7]));
  };
  value = add(of_warps[0]);
#pragma unroll 1
  for (unsigned i = 1; i * kBatch < warps; ++i) value += add(of_warps[i]);
  return value;
}

// A vector that reads as floats, and is zero until loaded. It stays in whole words, because across a branch
// the compiler gives each 16-bit element a register of its own.
template <class T, int kSize>
struct Loaded {
  using Word = std::conditional_t<sizeof(T) * kSize == 2, uint16_t, uint32_t>;
  static constexpr int kWords = sizeof(T) * kSize / sizeof(Word);
  Vector<Word, kWords> words{};

  Loaded() = default;
  __device__ explicit Loaded(const T* from)
      : words(load_vector<kWords>(reinterpret_cast<const Word*>(from))) {}

  __device__ float operator[](int i) const {
    const uint32_t word = words.at[i * sizeof(T) / 4];
    if (kTypeOf<T> == DType::f16) return f16_to_float(i % 2 ? word >> 16 : word);
    return float_from_bits(kTypeOf<T> == DType::f32 ? word : i % 2 ? word & 0xffff0000 : word << 16);
  }
};

template <class T, int kSize>
__device__ __forceinline__ void store_rounded(T* to, const Vector<float, kSize>& values) {
  Vector<T, kSize> rounded;
  for (int i = 0; i < kSize; ++i) rounded.at[i] = values.at[i];
  store_vector(to, rounded);
}

template <class T>
__device__ __forceinline__ float round_to(float value) {
  return static_cast<T>(value);
}

}  // namespace spillway::cuda
