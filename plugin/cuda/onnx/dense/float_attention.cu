// A block takes 64 queries of one head, 16 a warp, through all their keys with a running softmax. Values
// arrive while the scores are computed, and the next keys while the values are summed.
#include "cuda/attention/sequence.cuh"
#include "cuda/onnx/dense/float_attention.h"
#include "cuda/runtime/mma.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

constexpr int kTile = 64, kThreads = 4 * kWarp;
// Padding keeps the lanes of a load in different banks. The largest heads get less of it, to fit 99 KB.
SPILLWAY_SHARED int pitch_of_keys(int size) { return size + (size < kMaxFloatHeadSize ? 8 : 4); }
SPILLWAY_SHARED int pitch_of_values(int size) { return size + 4; }

// Rows from `rows` on become zero.
__device__ void fetch(float* tile, int pitch, const float* from, int64_t stride, int rows, int size) {
  for (int row = threadIdx.x / 8; row < kTile; row += kThreads / 8) {
    for (int column = threadIdx.x % 8 * 4; column < size; column += 32)
      copy_async(tile + row * pitch + column, from + (row < rows ? row * stride + column : 0),
                 row < rows ? 16 : 0);
  }
  commit_copies();
}

// Floats as the sum of a TF32 part and a rest.
template <int kCount>
struct Parts {
  uint32_t high[kCount], low[kCount];

  __device__ Parts(const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(values[i]));
      low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
    }
  }
};

// Lane t gives elements 2t and 2t + 1 of the depth as its words t and t + 4, on both sides. So a tile of
// scores is already laid out as an operand.
template <bool kExact>
__device__ __forceinline__ void accumulate(float (&sums)[4], const Parts<4>& a, const Parts<2>& b) {
  if (kExact) {
    float step[4] = {};  // Tensor Cores truncate their sums, so long ones are added outside
    mma<float>(step, a.low, b.high[0], b.high[1]);
    mma<float>(step, a.high, b.low[0], b.low[1]);
    mma<float>(step, a.high, b.high[0], b.high[1]);
    for (int i = 0; i < 4; ++i) sums[i] += step[i];
  } else {
    mma<float>(sums, a.high, b.high[0], b.high[1]);
  }
}

// Over the four lanes that share a row.
template <class Join>
__device__ __forceinline__ float across_row(float value, Join join) {
  value = join(value, __shfl_xor_sync(kAllLanes, value, 1));
  return join(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ __noinline__ float cap(float score, float limit) { return limit * tanhf(score / limit); }

// The size of a value is at most 8 * kOctets.
template <int kOctets, bool kExact>
__global__ void __launch_bounds__(kThreads) attention_kernel(const __grid_constant__ Attention p, int tiles) {
  extern __shared__ float4 shared[];
  const int size = p.head_size, pitch = pitch_of_keys(size), value_pitch = pitch_of_values(p.value_size);
  float *queries = reinterpret_cast<float*>(shared), *keys = queries + kTile * pitch,
        *values = keys + kTile * pitch;
  const int entry = blockIdx.y, head = blockIdx.x / tiles, first = blockIdx.x % tiles * kTile;
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4, row = threadIdx.x / kWarp * 16 + g;
  const Scoring& scoring = p.scoring;
  await_previous();

  const Sequence sequence(p, entry);
  sequence.report_misfit(p);
  const auto visible = [&](int at) {
    const KeyRange range = sequence.visible(scoring, min(first + at, p.tokens - 1));
    return KeyRange{range.begin, scoring.bias.data ? min(range.end, scoring.bias.width) : range.end};
  };
  const KeyRange seen[2] = {visible(row), visible(row + 8)}, all{visible(0).begin, visible(kTile - 1).end};
  const auto fetch_cached = [&](bool of_values, int key) {
    const Strides& strides = p.cache_strides(of_values);
    const auto* const cache = static_cast<const float*>(of_values ? p.present.values : p.present.keys);
    fetch(of_values ? values : keys, of_values ? value_pitch : pitch,
          cache + strides(entry, head / (p.heads / p.kv_heads), key), strides.token, all.end - key,
          p.size_of_head(of_values));
  };
  if (all.begin < all.end) {
    fetch(queries, pitch, static_cast<const float*>(p.query.data) + p.query.strides(entry, head, first),
          p.query.strides.token, p.tokens - first, size);
    fetch_cached(false, all.begin);
  }

  float sums[kOctets][4] = {}, largest[2] = {-INFINITY, -INFINITY}, totals[2] = {};
#pragma unroll 1
  for (int start = all.begin; start < all.end; start += kTile) {
    await_copies<0>();
    __syncthreads();
    fetch_cached(true, start);

    float scores[kTile / 8][4] = {};
#pragma unroll 1
    for (int depth = 2 * t; depth < size; depth += 8) {
      const auto upper = load_vector<2>(queries + row * pitch + depth);
      const auto lower = load_vector<2>(queries + (row + 8) * pitch + depth);
      const Parts<4> a({upper.at[0], lower.at[0], upper.at[1], lower.at[1]});
#pragma unroll
      for (int n = 0; n < kTile / 8; ++n)
        accumulate<kExact>(scores[n], a, load_vector<2>(keys + (n * 8 + g) * pitch + depth).at);
    }
    await_copies<0>();
    __syncthreads();
    if (start + kTile < all.end) fetch_cached(false, start + kTile);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto each = [&](auto&& body) {
#pragma unroll
        for (int i = 0; i < kTile / 4; ++i)
          body(scores[i / 2][2 * half + i % 2], start + 2 * t + i / 2 * 8 + i % 2);
      };
      each([&](float& score, int) { score *= scoring.scale; });
      if (scoring.softcap > 0) each([&](float& score, int) { score = cap(score, scoring.softcap); });
      if (scoring.bias.data) {
        const float* bias = static_cast<const float*>(scoring.bias.data) +
                            scoring.bias.strides(entry, head, min(first + row + 8 * half, p.tokens - 1));
        each([&](float& score, int key) { score += key < seen[half].end ? bias[key] : 0; });
      }
      if (start < seen[half].begin || start + kTile > seen[half].end)
        each([&](float& score, int key) {
          score = key >= seen[half].begin && key < seen[half].end ? score : -INFINITY;
        });

      float most = largest[half];
      each([&](float& score, int) { most = fmaxf(most, score); });
      most = across_row(most, [](float x, float y) { return fmaxf(x, y); });
      const float base = most == -INFINITY ? 0 : most, fading = __expf(largest[half] - base);
      largest[half] = most, totals[half] *= fading;
      each([&](float& score, int) { totals[half] += score = __expf(score - base); });
#pragma unroll
      for (auto& sum : sums) sum[2 * half] *= fading, sum[2 * half + 1] *= fading;
    }

#pragma unroll
    for (int k = 0; k < kTile / 8; ++k) {
      const Parts<4> a({scores[k][0], scores[k][2], scores[k][1], scores[k][3]});
      const float* from = values + (k * 8 + 2 * t) * value_pitch + g;
      // Columns past the head size repeat the last ones, and are not stored.
#pragma unroll
      for (int n = 0; n < kOctets; ++n) {
        const int column = min(n * 8, p.value_size - 8);
        accumulate<kExact>(sums[n], a, Parts<2>({from[column], from[value_pitch + column]}));
      }
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = across_row(totals[half], [](float x, float y) { return x + y; });
    const float inverse = total == 0 ? 0 : 1 / total;
    const int token = first + row + 8 * half;
    float* output = static_cast<float*>(p.output) + p.output_strides(entry, head, token) + 2 * t;
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      if (token < p.tokens && n * 8 < p.value_size)
        store_vector(output + n * 8,
                     Vector<float, 2>{sums[n][2 * half] * inverse, sums[n][2 * half + 1] * inverse});
    }
  }
}

}  // namespace

void attend_in_float(const Attention& p, bool tf32, Stream stream) {
  require_vector_aligned(p.query.data, p.present.keys, p.present.values, p.output);
  const int tiles = ceil_div(p.tokens, kTile);
  const int bytes = kTile * (2 * pitch_of_keys(p.head_size) + pitch_of_values(p.value_size)) * sizeof(float);
  const auto kernel = p.value_size <= 64 ? (tf32 ? attention_kernel<8, false> : attention_kernel<8, true>)
                                         : (tf32 ? attention_kernel<16, false> : attention_kernel<16, true>);
  launch(kernel, {dim3(tiles * p.heads, p.batch), kThreads, bytes}, stream, p, tiles);
}

}  // namespace spillway::cuda
