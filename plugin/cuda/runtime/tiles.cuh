// Matrices of a half type in shared memory, as operands of mma().
#pragma once

#include "cuda/runtime/mma.cuh"

namespace spillway::cuda {

inline constexpr int kChunk = 8;  // elements in 16 bytes

// Rows are one chunk longer than their data, so that eight of them fall into different banks.
template <class T, int kColumns>
struct SharedTile {
  static constexpr int kPitch = kColumns + kChunk;

  T* data;

  __device__ T* at(int row, int column) const { return data + row * kPitch + column; }
  __device__ SharedTile from(int row, int column = 0) const { return {at(row, column)}; }

  // Each of these loads the 16 x 16 elements at (row, column) across a warp. As `b` they make two operands of
  // 8 columns, words 0 and 1 then words 2 and 3; the tile holds b[k, n], or b[n, k] if transposed.
  __device__ void load_a(uint32_t (&a)[4], int row, int column) const {
    load<false>(a, at(lane() % 16, lane() / 16 * 8), row, column);
  }
  __device__ void load_b(uint32_t (&b)[4], int row, int column) const {
    load<true>(b, at(lane() % 16, lane() / 16 * 8), row, column);
  }
  __device__ void load_b_transposed(uint32_t (&b)[4], int row, int column) const {
    load<false>(b, at(lane() / 16 * 8 + lane() % 8, lane() & 8), row, column);
  }

 private:
  static __device__ int lane() { return threadIdx.x % kWarp; }

  template <bool kTranspose>
  static __device__ void load(uint32_t (&words)[4], const T* origin, int row, int column) {
    const uint32_t address =
        static_cast<uint32_t>(__cvta_generic_to_shared(origin)) + (row * kPitch + column) * sizeof(T);
#define SPILLWAY_LOAD(modifier)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])               \
               : "r"(address))
    if constexpr (kTranspose) {
      SPILLWAY_LOAD(".trans");
    } else {
      SPILLWAY_LOAD("");
    }
#undef SPILLWAY_LOAD
  }
};

// Starts a block's copy of kRows rows into `tile`, with zeros beyond `rows` and `columns`.
// `from`, `stride` and `columns` are in whole chunks.
template <int kRows, int kThreads, class T, int kColumns>
__device__ __forceinline__ void copy_tile(SharedTile<T, kColumns> tile, const T* from, int64_t stride,
                                          int rows, int columns) {
  constexpr int kChunks = kColumns / kChunk, kStep = kThreads / kChunks;
  static_assert(kRows % kStep == 0);
  const int row = threadIdx.x / kChunks, column = threadIdx.x % kChunks * kChunk;
  const int left = column < columns ? rows - row : 0;
  from += row * stride + column;
#pragma unroll
  for (int i = 0; i < kRows; i += kStep, from += kStep * stride) {
    copy_async(tile.at(row + i, column), from, i < left ? 16 : 0);
  }
}

// c[i] += a[i] * b, for a stack of 16 x 16 operands `a` and the two halves of `b`, at `column` of c.
template <class T, int kStack, int kOctets>
__device__ __forceinline__ void multiply(float (&c)[kStack][kOctets][4], int column,
                                         const uint32_t (&a)[kStack][4], const uint32_t (&b)[4]) {
#pragma unroll
  for (int i = 0; i < kStack; ++i) {
    mma<T>(c[i][column / 8], a[i], b[0], b[1]);
    mma<T>(c[i][column / 8 + 1], a[i], b[2], b[3]);
  }
}

}  // namespace spillway::cuda
