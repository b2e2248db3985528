// Attention of a warp's query rows over tiles of keys, on Tensor Cores with a running softmax.
// It knows nothing of caches, heads or masks.
#pragma once

#include "cuda/runtime/tiles.cuh"

namespace spillway::cuda {

inline constexpr float kLog2E = 1.44269504f;
inline constexpr float kNoScore = -1e30f;  // finite, so that a row with no key yet gives no NaN

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A row's softmax so far: `sum` is that of 2^(score - peak), with scores scaled to base 2.
struct alignas(8) Softmax {
  float peak, sum;
};

// A warp holds kStack x 16 rows and kColumns of their output. A lane has a share of 2 x kStack rows: the i-th
// is row(i). Its share of each is two columns of every eight.
template <class T, int kDim, int kStack, int kKeys, int kColumns>
struct AttentionRows {
  static constexpr int kRows = 2 * kStack, kTileKeys = kKeys;

  float output[kStack][kColumns / 8][4] = {};  // not yet divided by the sum
  float scores[kStack][kKeys / 8][4];
  float decays[kRows];
  Softmax softmax[kRows];  // until finish(), a sum is spread over the four lanes of its row

  static __device__ int row(int i) { return i * 8 + threadIdx.x % kWarp / 4; }
  static __device__ int first_column() { return threadIdx.x % 4 * 2; }

  __device__ void start(int i, Softmax state) {
    softmax[i] = {state.peak, first_column() == 0 ? state.sum : 0};
  }

  // Calls body(score, key) for this lane's scores of row(i).
  template <class Body>
  __device__ __forceinline__ void each_score(int i, Body body) {
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      body(scores[i / 2][n][i % 2 * 2], n * 8 + first_column());
      body(scores[i / 2][n][i % 2 * 2 + 1], n * 8 + first_column() + 1);
    }
  }

  // Calls body(first, second, column) for this lane's pairs of outputs of row(i).
  template <class Body>
  __device__ __forceinline__ void each_output(int i, Body body) {
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      body(output[i / 2][n][i % 2 * 2], output[i / 2][n][i % 2 * 2 + 1], n * 8 + first_column());
    }
  }

  // Calls body(chunk, column) with whole chunks of row(i) times `factor`. The warp makes the call.
  // A row's four lanes trade their pairs by a transposition in two rounds, so that each has every fourth
  // chunk.
  template <class Body>
  __device__ __forceinline__ void each_chunk(int i, float factor, Body body) const {
    const unsigned lane = threadIdx.x % 4;
#pragma unroll
    for (int first = 0; first < kColumns / 8; first += 4) {
      uint32_t pairs[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float (&four)[4] = output[i / 2][first + n];
        pairs[n] = pack<T>(four[i % 2 * 2] * factor, four[i % 2 * 2 + 1] * factor);
      }
      const auto trade = [&](int step, uint32_t& low, uint32_t& high) {
        const uint32_t taken = __shfl_xor_sync(kAllLanes, lane & step ? low : high, step);
        low = lane & step ? taken : low, high = lane & step ? high : taken;
      };
      trade(1, pairs[0], pairs[1]), trade(1, pairs[2], pairs[3]);
      trade(2, pairs[0], pairs[2]), trade(2, pairs[1], pairs[3]);
      body(uint4{pairs[0], pairs[1], pairs[2], pairs[3]}, (first + lane) * 8);
    }
  }

  template <class Scale>
  __device__ __forceinline__ void scale_columns(Scale scale_of_column) {
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      for (int j = 0; j < 2; ++j) {
        const float scale = scale_of_column(n * 8 + first_column() + j);
        for (int i = 0; i < kRows; ++i) output[i / 2][n][i % 2 * 2 + j] *= scale;
      }
    }
  }

  __device__ __forceinline__ void clear_scores() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) each_score(i, [](float& score, int) { score = 0; });
  }

  __device__ __forceinline__ void score(SharedTile<T, kDim> queries, SharedTile<T, kDim> keys) {
    clear_scores();
#pragma unroll
    for (int k = 0; k < kDim; k += 16) {
      uint32_t a[kStack][4], b[4];
#pragma unroll
      for (int i = 0; i < kStack; ++i) queries.load_a(a[i], i * 16, k);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        keys.load_b_transposed(b, key, k);
        multiply<T>(scores, key, a, b);
      }
    }
  }

  // Turns the scores into weights; `scale` is positive and takes them to base 2. Masked scores are -inf.
  // With `kRounded` the sum is of the weights as the product will see them, which cancels most of that error.
  template <bool kRounded = false>
  __device__ __forceinline__ void weigh(float scale) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float peak = -INFINITY;
      each_score(i, [&](float score, int) { peak = fmaxf(peak, score); });
      for (int step = 1; step < 4; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));
      peak = fmaxf(peak * scale, softmax[i].peak);
      decays[i] = fast_exp2(softmax[i].peak - peak);
      float sum = softmax[i].sum * decays[i];
      each_score(i, [&](float& score, int) {
        score = fast_exp2(fmaf(score, scale, -peak));
        sum += kRounded ? float(T(score)) : score;
      });
      softmax[i] = {peak, sum};
    }
  }

  // Brings the output so far to the peaks that `weigh` found.
  __device__ __forceinline__ void decay() {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      each_output(i, [&](float& first, float& second, int) { first *= decays[i], second *= decays[i]; });
  }

  // The weights' layout as a result is their layout as the next operand.
  __device__ __forceinline__ void pack_weights(int key, uint32_t (&a)[kStack][4]) const {
#pragma unroll
    for (int i = 0; i < kStack; ++i) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float (&weights)[4] = scores[i][key / 8 + word / 2];
        a[i][word] = pack<T>(weights[word % 2 * 2], weights[word % 2 * 2 + 1]);
      }
    }
  }

  __device__ __forceinline__ void accumulate(SharedTile<T, kDim> values) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t a[kStack][4], b[4];
      pack_weights(key, a);
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        values.load_b(b, key, column);
        multiply<T>(output, column, a, b);
      }
    }
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (Softmax& state : softmax) {
      for (int step = 1; step < 4; step *= 2) state.sum += __shfl_xor_sync(kAllLanes, state.sum, step);
    }
  }
};

}  // namespace spillway::cuda
