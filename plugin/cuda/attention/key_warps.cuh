// For a block of four warps that share 16 rows, and divide a tile's keys and the output's columns:
//
//     heads of 128 or less         of 256                  of 512
//     warp 0: keys  0 to 15        keys  0 to 15, left     keys 0 to 15, first quarter
//     warp 1: keys 16 to 31        keys  0 to 15, right    keys 0 to 15, second quarter
//     warp 2: keys 32 to 47        keys 16 to 31, left     ...
//     warp 3: keys 48 to 63        keys 16 to 31, right
//
// Each keeps a softmax of its own, and they join those once, at the end.
#pragma once

#include "cuda/attention/core.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {

// Heads are padded with zeros to kDim.
template <int kHeadDim>
struct KeyWarps {
  static constexpr int kDim = kHeadDim, kRows = 16, kColumns = std::min(kDim, 128);
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp;
  static constexpr int kColumnWarps = kDim / kColumns, kKeyWarps = kWarps / kColumnWarps;
  static constexpr int kKeys = 16 * kKeyWarps;

  template <class T>
  using Rows = AttentionRows<T, kDim, 1, 16, kColumns>;

  struct Results {
    float outputs[kKeyWarps][kRows][kDim + kChunk];
    Softmax states[kKeyWarps][kRows];
  };

  __device__ static int key_warp() { return threadIdx.x / kWarp / kColumnWarps; }
  __device__ static int warp_column() { return threadIdx.x / kWarp % kColumnWarps * kColumns; }

  // Calls body(row, column, softmax, output) for each chunk of the first `rows` rows. The output is not yet
  // divided by the sum. The shared `memory` may be in use until all warps are here.
  template <class T, class Body>
  __device__ static void join(Rows<T>& mine, int rows, void* memory, Body body) {
    Results& all = *static_cast<Results*>(memory);
    mine.finish();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = mine.row(i);
      if (row >= rows) continue;
      if (warp_column() + mine.first_column() == 0) all.states[key_warp()][row] = mine.softmax[i];
      mine.each_output(i, [&](float x, float y, int column) {
        *reinterpret_cast<float2*>(&all.outputs[key_warp()][row][warp_column() + column]) = {x, y};
      });
    }
    __syncthreads();

    constexpr int kChunks = kDim / kChunk;
    const int column = threadIdx.x % kChunks * kChunk;
#pragma unroll 1
    for (int row = threadIdx.x / kChunks; row < rows; row += kThreads / kChunks) {
      Softmax state{kNoScore, 0};
      for (int warp = 0; warp < kKeyWarps; ++warp) state.peak = fmaxf(state.peak, all.states[warp][row].peak);
      Vector<float, kChunk> total{};
      for (int warp = 0; warp < kKeyWarps; ++warp) {
        const float weight = fast_exp2(all.states[warp][row].peak - state.peak);
        const auto part = load_vector<kChunk>(&all.outputs[warp][row][column]);
        state.sum += weight * all.states[warp][row].sum;
        for (int j = 0; j < kChunk; ++j) total.at[j] += weight * part.at[j];
      }
      body(row, column, state, total);
    }
  }
};

}  // namespace spillway::cuda
