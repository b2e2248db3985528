// What precedes the attention itself: lengths, the QK norm, the rotation and the append to the cache.
#pragma once

#include "cuda/attention.h"
#include "cuda/tiles.cuh"
#include "cuda/vector.cuh"

namespace spillway::cuda {

struct KeyRange {
  int begin, end;
};

// One entry of the batch. Its new tokens take the places [past, total) of the cache; any others are padding.
struct Sequence {
  int entry, past, total;

  // A length that does not fit gives an empty sequence.
  __device__ Sequence(const Attention& p, int index, int last) : entry(index), past(0), total(0) {
    if (last < 0 || last >= p.present.capacity || last + 1 - p.tokens > p.past.capacity) return;
    total = last + 1;
    past = max(total - p.tokens, 0);
  }

  __device__ KeyRange visible(const Scoring& scoring, int token) const {
    const int end = scoring.causal ? min(past + token + 1, total) : total;
    return {max(end - scoring.window, 0), end};
  }
};

__device__ __forceinline__ Sequence read_sequence(const Attention& p, int entry) {
  const int last = p.last[entry];
  const Sequence sequence(p, entry, last);
  if (sequence.total == 0 && threadIdx.x == 0) report(p.fault, Fault::sequence_length, last);
  return sequence;
}

__device__ __forceinline__ int64_t cache_offset(const Attention& p, int entry, int kv_head, int place) {
  return ((int64_t{entry} * p.kv_heads + kv_head) * p.present.capacity + place) * p.head_size;
}

// The row of the rotary tables for a new token, or -1 where it has none.
__device__ __forceinline__ int64_t rotary_row(const Attention& p, const Sequence& sequence, int token) {
  const Rotary& rotary = p.rotary;
  const int place = sequence.past + token;
  const int64_t position =
      rotary.positions ? rotary.positions[sequence.entry * rotary.stride + token] : place;
  if (position >= 0 && position < rotary.length) return position;
  if (place < sequence.total) report(p.fault, Fault::position, position);
  return -1;
}

enum class Part { query, key, value };

struct HeadIndex {
  Part part;
  int token, head;
  bool exists;  // if not, it reads as zeros
};

// Reads a head of a new token, normalized and rotated, one chunk for each of kDim / kChunk neighbouring
// lanes. The whole warp makes the call.
template <class T, int kDim>
__device__ Vector<T> read_head(const Attention& p, const Sequence& sequence, HeadIndex index) {
  constexpr int kLanes = kDim / kChunk;
  const Heads& heads = index.part == Part::query ? p.query : index.part == Part::key ? p.key : p.value;
  const int lane = threadIdx.x % kLanes, column = lane * kChunk, pairs = p.rotary.pairs;
  const bool exists = index.exists && column < p.head_size, norms = exists && heads.norm_weight;
  const auto load = [](bool wanted, const void* data, int64_t offset) {
    return wanted ? load_vector<kChunk>(static_cast<const T*>(data) + offset) : Vector<T>{};
  };

  const int64_t token = int64_t{sequence.entry} * p.tokens + index.token;
  const Vector<T> raw = load(exists, heads.data, token * heads.stride + index.head * p.head_size + column);
  if (pairs == 0 && !p.query.norm_weight && !p.key.norm_weight) return raw;

  const Vector<T> weight = load(norms, heads.norm_weight, column);
  const bool rotary = exists && index.part != Part::value && column < 2 * pairs,
             second_half = column >= pairs;
  const int64_t row = rotary ? rotary_row(p, sequence, index.token) : -1;
  const int first_pair = p.rotary.interleaved ? lane / 2 * kChunk : second_half ? column - pairs : column;
  const Vector<T> cos = load(row >= 0, p.rotary.cos, row * pairs + first_pair);
  const Vector<T> sin = load(row >= 0, p.rotary.sin, row * pairs + first_pair);

  float x[kChunk], squares = 0;
  for (int i = 0; i < kChunk; ++i) {
    x[i] = raw.at[i];
    squares += x[i] * x[i];
  }
  for (int step = kLanes / 2; step > 0; step /= 2) squares += __shfl_xor_sync(kAllLanes, squares, step);
  if (norms) {
    const float factor = rsqrtf(__fdividef(squares, p.head_size) + heads.epsilon);
    for (int i = 0; i < kChunk; ++i) x[i] *= factor * float(weight.at[i]);
  }

  Vector<T> result;
  const auto rotate = [&](int i, float partner, float c, float s, bool second) {
    result.at[i] = row < 0 ? x[i] : x[i] * c + (second ? partner : -partner) * s;
  };
  if (p.rotary.interleaved) {
    const auto angle = [&](const Vector<T>& table, int i) {
      return lane % 2 ? float(table.at[4 + i / 2]) : float(table.at[i / 2]);
    };
    for (int i = 0; i < kChunk; ++i) rotate(i, x[i ^ 1], angle(cos, i), angle(sin, i), i % 2);
  } else {
    const int partner = lane + (second_half ? -pairs : pairs) / kChunk;
    for (int i = 0; i < kChunk; ++i) {
      rotate(i, __shfl_sync(kAllLanes, x[i], partner, kLanes), cos.at[i], sin.at[i], second_half);
    }
  }
  return result;
}

// Moves a head of a new token to the cache, or a query head to its place in the output.
template <class T, int kDim>
__device__ void place_head(const Attention& p, const Sequence& sequence, HeadIndex index) {
  const int column = threadIdx.x % (kDim / kChunk) * kChunk, place = sequence.past + index.token;
  const bool query = index.part == Part::query;
  index.exists = index.exists && (query || place < sequence.total);
  const Vector<T> chunk = read_head<T, kDim>(p, sequence, index);
  if (!index.exists || column >= p.head_size) return;
  void* tensor = query ? p.output : index.part == Part::key ? p.present.keys : p.present.values;
  const int64_t offset =
      query ? ((int64_t{sequence.entry} * p.tokens + index.token) * p.heads + index.head) * p.head_size
            : cache_offset(p, sequence.entry, index.head, place);
  store_vector(static_cast<T*>(tensor) + offset + column, chunk);
}

}  // namespace spillway::cuda
