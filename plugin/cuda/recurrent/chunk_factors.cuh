// What the chunked recurrence finds for each chunk before it knows the state. chunked.cu has the formulas.
#pragma once

#include "cuda/recurrent/parts.cuh"
#include "cuda/runtime/tiles.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda::recurrence {

constexpr int kSpan = 16;  // tokens in a chunk
constexpr int kKeys = 128;

struct alignas(16) Factors {
  float update[2][kSpan][8], mix[2][kSpan][8];  // element (t, s) is at [s / 8][t][s % 8]
  float recall[kSpan], read[kSpan], decay;
};

// Products of a chunk's rows with each other.
struct alignas(16) Grams {
  static constexpr int kPitch = kSpan + 4;

  float key_key[kSpan][kPitch], query_key[kSpan][kPitch], query_query[kSpan][kPitch];
};

template <class T>
__device__ void find_grams(const Recurrence& p, const Heads& heads, int token, int rows, Grams& grams) {
  using Words = Vector<uint32_t>;
  constexpr int kSteps = kKeys / (4 * kChunk);
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  // The order of the keys does not matter, so each lane takes 16 bytes that lie together.
  Words queries[kSteps][2] = {}, keys[kSteps][2] = {};
  for (int i = 0; i < kSteps; ++i) {
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + g, key = (4 * i + t) * kChunk;
      if (row >= rows || key >= p.key_size) continue;
      queries[i][half] =
          *reinterpret_cast<const Words*>(row_of<T>(p.query, token + row, heads.query, p.key_size) + key);
      keys[i][half] =
          *reinterpret_cast<const Words*>(row_of<T>(p.key, token + row, heads.key, p.key_size) + key);
    }
  }
  const auto product = [&](const Words(&a)[kSteps][2], const Words(&b)[kSteps][2], auto& result) {
    for (int octet = 0; octet < 2; ++octet) {
      float sums[4] = {};
      for (int i = 0; i < kSteps; ++i) {
        for (int j = 0; j < 4; j += 2) {
          mma<T>(sums, {a[i][0].at[j], a[i][1].at[j], a[i][0].at[j + 1], a[i][1].at[j + 1]},
                 b[i][octet].at[j], b[i][octet].at[j + 1]);
        }
      }
      for (int i = 0; i < 4; ++i) result[i / 2 * 8 + g][8 * octet + 2 * t + i % 2] = sums[i];
    }
  };
  product(keys, keys, grams.key_key);
  product(queries, keys, grams.query_key);
  product(queries, queries, grams.query_query);
  __syncwarp();
}

// Forward substitution gives the share of Y's row s in each token's delta. It takes a warp, whose lanes s and
// s + 16 stand for token s. `since` takes that token's key to the end of the chunk.
__device__ __forceinline__ void solve(const Grams& grams, float beta, float since, float skip,
                                      Factors& factors) {
  const int s = threadIdx.x % kSpan;
  const bool upper = threadIdx.x >= kSpan;
  float shares[kSpan];
#pragma unroll
  for (int t = 0; t < kSpan; ++t) {
    shares[t] = t == s ? beta : 0;
    float mix = t == s ? skip : 0;
#pragma unroll
    for (int i = 0; i < t; ++i) shares[t] -= grams.key_key[t][i] * shares[i];
#pragma unroll
    for (int i = 0; i <= t; ++i) mix += grams.query_key[t][i] * shares[i];
    const float update = shares[t] * __shfl_sync(kAllLanes, since, t);
    (upper ? factors.mix : factors.update)[s / 8][t][s % 8] = upper ? mix : update;
  }
}

// A block is one warp, for one chunk and output head. Lanes s and s + 16 stand for token s.
template <class T>
__global__ void __launch_bounds__(kWarp) factors_kernel(const Recurrence p, int end, Factors* all_factors) {
  __shared__ Grams grams;
  const Heads heads(p);
  const int s = threadIdx.x % kSpan;
  const bool upper = threadIdx.x >= kSpan;
  await_previous();
  const Piece piece = find_piece(p.sequences, blockIdx.x, kSpan);
  const int token = piece.sequence.start + piece.offset,
            rows = min(piece.sequence.length, end) - piece.offset;
  if (rows <= 0 || piece.sequence.length < p.shortest) return;
  find_grams<T>(p, heads, token, rows, grams);

  const Recurrence::Gates& gates = p.gates;
  float decay = 1, beta = s < rows;
  const HeadSteps steps(p, heads.value);
  if (s < rows && gates.decay) {
    const float raw = load_float(gates.decay, gates.type, decay_index(p, token + s, heads.value));
    if (p.steps.rate) {
      beta = steps.step(p, raw);
      decay = steps.decay(beta);
    } else {
      const bool fused = gates.activation != gates.none;
      decay =
          decay_factor(gates, raw, fused ? gates.a_log[heads.value] : 0, fused ? gates.bias[heads.value] : 0);
    }
  }
  if (s < rows && gates.beta) {
    beta = load_float(gates.beta, gates.type, beta_index(p, token + s, heads.value));
    if (gates.sigmoid_beta) beta = sigmoid(beta);
  }
  const float key_scale = p.normalize ? inverse_length(grams.key_key[s][s]) : 1;
  const float query_scale = p.scale * (p.normalize ? inverse_length(grams.query_query[s][s]) : 1);
  const float recall_scale = gates.beta ? key_scale : 0;
  __syncwarp();

  // Element (t, s) of each Gram matrix becomes what token t sees of token s's delta. Decays are multiplied:
  // differences of summed logarithms would cancel.
  auto& gram = upper ? grams.query_key : grams.key_key;
  const float row_scale = upper ? query_scale : beta * recall_scale;
  float until_s = 1, since_s = key_scale;
#pragma unroll
  for (int t = 0; t < kSpan; ++t) {
    (t <= s ? until_s : since_s) *= __shfl_sync(kAllLanes, decay, t);
    gram[t][s] *= since_s * __shfl_sync(kAllLanes, row_scale, t, kSpan);
  }
  __syncwarp();

  Factors& factors = all_factors[int64_t{blockIdx.y} * gridDim.x + blockIdx.x];
  solve(grams, beta, since_s, steps.skip, factors);
  (upper ? factors.read : factors.recall)[s] = until_s * (upper ? query_scale : recall_scale);
  if (threadIdx.x == kSpan - 1) factors.decay = until_s;
}

// Where each key has a decay of its own, that cannot be a factor of a whole row. The walk then takes these
// in place of Q and K. Like those, they are rounded to T.
template <class T>
struct alignas(16) DecayedRows {
  T queries[kSpan][kKeys], keys[kSpan][kKeys];  // decayed from the start of the chunk
  T late_keys[kSpan][kKeys];                    // decayed to its end, for the update
  float decays[kKeys];                          // of the whole chunk
};

// A block has one chunk and output head. Eight neighbouring threads have one token, and each a slice of its
// keys.
inline constexpr int kSlices = 8, kSliceKeys = kKeys / kSlices;

struct Slice {
  float at[kSliceKeys];

  // Slices interleave by fours, so that their loads meet no bank twice.
  static __device__ int key(int i) { return (i / 4 * kSlices + threadIdx.x % kSlices) * 4 + i % 4; }

  static __device__ Slice load(const float* row) {
    Slice slice;
    for (int i = 0; i < kSliceKeys; i += 4) {
      const Vector<float, 4> four = load_vector<4>(row + key(i));
      for (int j = 0; j < 4; ++j) slice.at[i + j] = four.at[j];
    }
    return slice;
  }

  template <class To>
  __device__ void store(To* row) const {
    for (int i = 0; i < kSliceKeys; i += 4) {
      Vector<To, 4> four;
      for (int j = 0; j < 4; ++j) four.at[j] = at[i + j];
      store_vector(row + key(i), four);
    }
  }

  __device__ Slice operator*(const Slice& other) const {
    Slice product;
    for (int i = 0; i < kSliceKeys; ++i) product.at[i] = at[i] * other.at[i];
    return product;
  }

  // Over all the token's slices.
  __device__ float dot(const Slice& other) const {
    float sum = 0;
    for (int i = 0; i < kSliceKeys; ++i) sum += at[i] * other.at[i];
    for (int step = kSlices / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum;
  }

  __device__ void normalize() {
    const float factor = inverse_length(dot(*this));
    for (float& each : at) each *= factor;
  }
};

struct alignas(16) ChunkRows {
  float queries[kSpan][kKeys], keys[kSpan][kKeys], decays[kSpan][kKeys], betas[kSpan];
};

// For SlotDeltaNet, whose queries and keys are normalized and whose gates are activated here.
template <class T>
__global__ void __launch_bounds__(kSpan* kSlices)
    factors_by_key_kernel(const Recurrence p, int end, Factors* all_factors, DecayedRows<T>* all_rows) {
  __shared__ ChunkRows chunk;
  __shared__ Grams grams;
  const Heads heads(p);
  const Recurrence::Gates& gates = p.gates;
  const int s = threadIdx.x / kSlices;
  await_previous();
  const Piece piece = find_piece(p.sequences, blockIdx.x, kSpan);
  const int token = piece.sequence.start + piece.offset + s,
            rows = min(piece.sequence.length, end) - piece.offset;
  if (rows <= 0 || piece.sequence.length < p.shortest) return;

  Slice query{}, key{}, until;
#pragma unroll
  for (int i = 0; i < kSliceKeys; ++i) {
    const int at = Slice::key(i), decay = heads.value * p.key_size + at;
    until.at[i] = 1;
    if (s >= rows || at >= p.key_size) continue;
    query.at[i] = row_of<T>(p.query, token, heads.query, p.key_size)[at];
    key.at[i] = row_of<T>(p.key, token, heads.key, p.key_size)[at];
    const float raw = static_cast<const T*>(gates.decay)[int64_t{token} * p.decay_width() + decay];
    until.at[i] = decay_factor(gates, raw, gates.a_log[heads.value], gates.bias[decay]);
  }
  query.normalize(), key.normalize();
  query.store(chunk.queries[s]), key.store(chunk.keys[s]), until.store(chunk.decays[s]);
  if (threadIdx.x % kSlices == 0)
    chunk.betas[s] =
        s < rows ? sigmoid(static_cast<const T*>(gates.beta)[beta_index(p, token, heads.value)]) : 0;
  __syncthreads();

  // `until` gathers the decays up to token s, and `late` is its key as token t sees it.
  Slice late = key;
#pragma unroll 1
  for (int t = 0; t < kSpan; ++t) {
    const Slice decays = Slice::load(chunk.decays[t]);
    if (t < s) until = until * decays;
    if (t > s) late = late * decays;
    const float key_key = late.dot(Slice::load(chunk.keys[t])),
                query_key = late.dot(Slice::load(chunk.queries[t]));
    if (threadIdx.x % kSlices == 0)
      grams.key_key[t][s] = key_key * chunk.betas[t], grams.query_key[t][s] = query_key * p.scale;
  }
  const int64_t index = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  DecayedRows<T>& decayed = all_rows[index];
  (query * until).store(decayed.queries[s]);
  (key * until).store(decayed.keys[s]);
  late.store(decayed.late_keys[s]);
  if (s == kSpan - 1) until.store(decayed.decays);
  __syncthreads();

  if (threadIdx.x >= kWarp) return;
  Factors& factors = all_factors[index];
  solve(grams, chunk.betas[threadIdx.x % kSpan], 1, 0, factors);
  if (threadIdx.x < kSpan) factors.read[threadIdx.x] = p.scale, factors.recall[threadIdx.x] = 1;
}

}  // namespace spillway::cuda::recurrence
