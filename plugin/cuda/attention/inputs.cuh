// What precedes the attention itself: the QK norm, the rotation and the append to the cache.
#pragma once

#include "cuda/attention/cache.cuh"

namespace spillway::cuda {

// Queries take on a quantized cache's scales, and this factor, which keeps them clear of float16's
// subnormals.
inline constexpr float kQueryGain = 16;

enum class Part { query, key, value };

struct HeadIndex {
  Part part;
  int token, head;
  bool exists;  // if not, it reads as zeros
};

// Member by member, which keeps a copy of the problem in registers.
__device__ __forceinline__ Heads heads_of(const Attention& p, Part part) {
  const auto pick = [&](auto member) {
    const auto query = member(p.query), key = member(p.key), value = member(p.value);
    return part == Part::query ? query : part == Part::key ? key : value;
  };
  return {pick([](const Heads& heads) { return heads.data; }),
          {pick([](const Heads& heads) { return heads.strides.entry; }),
           pick([](const Heads& heads) { return heads.strides.head; }),
           pick([](const Heads& heads) { return heads.strides.token; })},
          pick([](const Heads& heads) { return heads.norm_weight; }),
          pick([](const Heads& heads) { return heads.epsilon; })};
}

// How many neighbouring lanes share a head.
template <int kDim>
inline constexpr int kHeadLanes = std::min(kDim / kChunk, kWarp);

// The row of the rotary tables for a new token, or -1 where it has none.
__device__ __forceinline__ int64_t rotary_row(const Attention& p, const Sequence& sequence, int token) {
  const Rotary& rotary = p.rotary;
  if (rotary.by_token) return sequence.first + token;
  const int place = sequence.past + token;
  const int64_t position = rotary.positions ? rotary.positions[sequence.entry * rotary.stride + token]
                                            : int64_t{sequence.dropped} + place;
  if (position >= 0 && position < rotary.length) return position;
  if (place < sequence.total) report(p.fault, Fault::position, position);
  return -1;
}

// Reads a head of a new token, normalized and rotated, and calls body(column, chunk) with this lane's chunks.
// The whole warp makes the call. Where the lengths are settled it may come before `await_previous`.
template <class T, int kDim, class Body>
__device__ void read_head(const Attention& p, const Sequence& sequence, HeadIndex index, Body body) {
  constexpr int kLanes = kHeadLanes<kDim>, kStep = kLanes * kChunk;
  const Heads heads = heads_of(p, index.part);
  const T* const head = static_cast<const T*>(heads.data) +
                        heads.strides(sequence.entry, index.head, sequence.first + index.token);
  const auto load = [](bool wanted, const void* data, int64_t offset) {
    return wanted ? load_vector<kChunk>(static_cast<const T*>(data) + offset) : Vector<T>{};
  };
  const int size = index.exists ? p.head_size : 0, pairs = p.rotary.pairs;

#pragma unroll 1
  for (int column = threadIdx.x % kLanes * kChunk; column < kDim; column += kStep) {
    const bool exists = column < size, norms = exists && heads.norm_weight;
    if (pairs == 0 && !p.query.norm_weight && p.quantization.type == CacheType::plain) {
      await_previous();
      body(column, load(exists, head, column));
      continue;
    }

    // Without interleaving, an element's partner is in another chunk.
    const int within = column - p.rotary.offset;
    const bool rotary = exists && index.part != Part::value && within >= 0 && within < 2 * pairs;
    const bool second = within >= pairs, apart = rotary && !p.rotary.interleaved;
    const int other = column + (second ? -pairs : pairs);
    const int64_t row = rotary ? rotary_row(p, sequence, index.token) : -1;
    const int first_pair = p.rotary.interleaved ? within / 16 * kChunk : second ? within - pairs : within;
    await_previous();
    Vector<T> result = load(exists, head, column);
    const Vector<T> partners = load(apart, head, other),
                    partner_weights = load(apart && norms, heads.norm_weight, other);
    const Vector<T> weights = load(norms, heads.norm_weight, column);
    const Vector<T> rest = load(kDim > kStep && (column ^ kStep) < size, head, column ^ kStep);
    const Vector<T> cos = load(row >= 0, p.rotary.cos, row * pairs + first_pair);
    const Vector<T> sin = load(row >= 0, p.rotary.sin, row * pairs + first_pair);

    float x[kChunk], y[kChunk], squares = 0;
    for (int i = 0; i < kChunk; ++i) {
      x[i] = result.at[i], y[i] = partners.at[i];
      squares += x[i] * x[i] + (kDim > kStep ? float(rest.at[i]) * float(rest.at[i]) : 0);
    }
    for (int step = kLanes / 2; step > 0; step /= 2) squares += __shfl_xor_sync(kAllLanes, squares, step);
    if (norms) {
      const float factor = rsqrtf(__fdividef(squares, p.head_size) + heads.epsilon);
      for (int i = 0; i < kChunk; ++i)
        x[i] *= factor * float(weights.at[i]), y[i] *= factor * float(partner_weights.at[i]);
    }
    if (row >= 0 && p.rotary.interleaved) {
      for (int i = 0; i < kChunk; i += 2) {
        const auto angle = [&](const Vector<T>& table) {
          return within & kChunk ? float(table.at[4 + i / 2]) : float(table.at[i / 2]);
        };
        const float a = x[i], b = x[i + 1];
        x[i] = a * angle(cos) - b * angle(sin), x[i + 1] = b * angle(cos) + a * angle(sin);
      }
    } else if (row >= 0) {
      for (int i = 0; i < kChunk; ++i)
        x[i] = x[i] * float(cos.at[i]) + (second ? y[i] : -y[i]) * float(sin.at[i]);
    }
    if (exists && index.part == Part::query && p.quantization.type != CacheType::plain) {
      const int kv_head = index.head / (p.heads / p.kv_heads);
      for (int i = 0; i < kChunk; ++i) x[i] *= kQueryGain * scale_of(p, false, kv_head, column + i);
    }
    for (int i = 0; i < kChunk; ++i) result.at[i] = x[i];
    body(column, result);
  }
}

// Where a new token's key and value go.
__device__ __forceinline__ int64_t new_offset(const Attention& p, const Sequence& sequence, HeadIndex index) {
  if (!p.pages.slots) return cache_offset(p, sequence, index.head, sequence.past + index.token);
  const int slot = p.pages.slots[sequence.first + index.token];
  check_index(p, slot, int64_t{p.pages.count} * p.pages.size);
  return slot < 0 ? kUnmapped : offset_in_pages(p, slot / p.pages.size, index.head, slot % p.pages.size);
}

// Moves a head of a new token to the cache, or a query head to its place in the output.
template <class T, int kDim>
__device__ void place_head(const Attention& p, const Sequence& sequence, HeadIndex index) {
  const bool query = index.part == Part::query;
  index.exists = index.exists && (query || sequence.past + index.token < sequence.total);
  const int64_t offset = !index.exists ? kUnmapped
                         : query ? p.output_strides(sequence.entry, index.head, sequence.first + index.token)
                                 : new_offset(p, sequence, index);
  read_head<T, kDim>(p, sequence, index, [&](int column, const Vector<T>& chunk) {
    if (offset == kUnmapped || column >= p.head_size) return;
    if (query) return store_vector(static_cast<T*>(p.output) + offset + column, chunk);
    store_in_cache(p, index.part == Part::value, index.head, offset, column, chunk);
  });
}

}  // namespace spillway::cuda
