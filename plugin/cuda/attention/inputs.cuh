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

// How one lane's chunk of a head is normalized and rotated. Each element is mixed with its partner in the
// rotation, and the sum is divided by the head's root mean square:
//
//     result = (own factor * element + partner's factor * partner) / rms
//
// The factors depend on the token and the column, so the queries of one key-value head share them.
template <class T, int kDim>
class ChunkRule {
 public:
  static constexpr int kLanes = kHeadLanes<kDim>, kStep = kLanes * kChunk;

  struct Elements {
    Vector<T> own, partners, rest;  // the last are the lane's other chunk of a wide head
  };
  struct Factors {
    float own[kChunk], partner[kChunk];
  };

  // Where the lengths are settled, this may come before `await_previous`.
  __device__ ChunkRule(const Attention& problem, const Sequence& sequence, HeadIndex index, int column)
      : p(problem), index_(index), column_(column) {
    if (exists_ && index.part != Part::value && within_ >= 0 && within_ < 2 * p.rotary.pairs)
      row_ = rotary_row(p, sequence, index.token);
  }

  __device__ Elements load(const T* head) const {
    return {load_if(exists_, head, column_), load_if(has_partners_apart(), head, other_column()),
            load_if(kDim > kStep && index_.exists && (column_ ^ kStep) < p.head_size, head, column_ ^ kStep)};
  }

  __device__ Factors factors() const {
    const int pairs = p.rotary.pairs;
    const bool interleaved = p.rotary.interleaved, second = within_ >= pairs;
    const int first_pair = interleaved ? within_ / 16 * kChunk : second ? within_ - pairs : within_;
    const Vector<T> weights = load_if(norms(), heads_.norm_weight, column_);
    const Vector<T> weights_apart =
        load_if(norms() && has_partners_apart(), heads_.norm_weight, other_column());
    const Vector<T> cos = load_if(row_ >= 0, p.rotary.cos, row_ * pairs + first_pair);
    const Vector<T> sin = load_if(row_ >= 0, p.rotary.sin, row_ * pairs + first_pair);

    Factors result;
    const auto set = [&](int i, T cosine, T sine, bool is_second, T partner_weight) {
      result.own[i] = (norms() ? float(weights.at[i]) : 1) * (row_ >= 0 ? float(cosine) : 1);
      result.partner[i] = (norms() ? float(partner_weight) : 1) * (is_second ? float(sine) : -float(sine));
    };
    if (interleaved) {
      for (int i = 0; i < kChunk; ++i) {
        const auto angle = [&](const Vector<T>& table) {
          return within_ & kChunk ? T(table.at[4 + i / 2]) : T(table.at[i / 2]);
        };
        set(i, angle(cos), angle(sin), i % 2, weights.at[i ^ 1]);
      }
    } else {
      for (int i = 0; i < kChunk; ++i) set(i, cos.at[i], sin.at[i], second, weights_apart.at[i]);
    }
    if (exists_ && index_.part == Part::query && p.quantization.type != CacheType::plain) {
      const int kv_head = index_.head / (p.heads / p.kv_heads);
      for (int i = 0; i < kChunk; ++i) {
        const float scale = kQueryGain * scale_of(p, false, kv_head, column_ + i);
        result.own[i] *= scale, result.partner[i] *= scale;
      }
    }
    return result;
  }

  // The whole warp makes this call.
  __device__ Vector<T> apply(const Factors& factors, Elements x) const {
    float squares = 0;
    for (int i = 0; i < kChunk; ++i) {
      const float own = x.own.at[i], rest = x.rest.at[i];
      squares += own * own + (kDim > kStep ? rest * rest : 0);
    }
    for (int step = kLanes / 2; step > 0; step /= 2) squares += __shfl_xor_sync(kAllLanes, squares, step);
    const float norm = norms() ? rsqrtf(__fdividef(squares, p.head_size) + heads_.epsilon) : 1;
    if (row_ >= 0 && p.rotary.interleaved) {
      for (int i = 0; i < kChunk; ++i) x.partners.at[i] = x.own.at[i ^ 1];
    }
    Vector<T> result;
    for (int i = 0; i < kChunk; ++i)
      result.at[i] =
          norm * (factors.own[i] * float(x.own.at[i]) + factors.partner[i] * float(x.partners.at[i]));
    return result;
  }

 private:
  __device__ static Vector<T> load_if(bool wanted, const void* data, int64_t offset) {
    return wanted ? load_vector<kChunk>(static_cast<const T*>(data) + offset) : Vector<T>{};
  }

  __device__ bool norms() const { return exists_ && heads_.norm_weight; }
  // Without interleaving, the partners are in another chunk.
  __device__ bool has_partners_apart() const { return row_ >= 0 && !p.rotary.interleaved; }
  __device__ int other_column() const {
    return column_ + (within_ >= p.rotary.pairs ? -p.rotary.pairs : p.rotary.pairs);
  }

  const Attention& p;
  const HeadIndex index_;
  const int column_, within_ = column_ - p.rotary.offset;
  const Heads heads_ = heads_of(p, index_.part);
  const bool exists_ = index_.exists && column_ < p.head_size;
  int64_t row_ = -1;  // of the rotary tables, if the chunk rotates
};

// Reads a head of a new token, normalized and rotated, and calls body(column, chunk) with this lane's chunks.
// The whole warp makes the call. Where the lengths are settled it may come before `await_previous`.
template <class T, int kDim, class Body>
__device__ void read_head(const Attention& p, const Sequence& sequence, HeadIndex index, Body body) {
  using Rule = ChunkRule<T, kDim>;
  const Heads heads = heads_of(p, index.part);
  const T* const head = static_cast<const T*>(heads.data) +
                        heads.strides(sequence.entry, index.head, sequence.first + index.token);
#pragma unroll 1
  for (int column = threadIdx.x % Rule::kLanes * kChunk; column < kDim; column += Rule::kStep) {
    if (p.rotary.pairs == 0 && !p.query.norm_weight && p.quantization.type == CacheType::plain) {
      await_previous();
      body(column, index.exists && column < p.head_size ? load_vector<kChunk>(head + column) : Vector<T>{});
      continue;
    }
    const Rule rule(p, sequence, index, column);
    await_previous();
    const auto elements = rule.load(head);
    body(column, rule.apply(rule.factors(), elements));
  }
}

// Where a new token's key and value go.
__device__ __forceinline__ int64_t new_offset(const Attention& p, const Sequence& sequence, HeadIndex index) {
  if (!p.pages.slots) return cache_offset(p, sequence, index.head, sequence.past + index.token);
  const int slot = p.pages.slots[sequence.first + index.token];
  check_index(p, slot, int64_t{p.pages.count} * p.pages.size);
  return slot < 0 ? kUnmapped : offset_in_pages(p, slot / p.pages.size, index.head, slot % p.pages.size);
}

// Moves a key or a value of a new token to the cache.
template <class T, int kDim>
__device__ void place_head(const Attention& p, const Sequence& sequence, HeadIndex index) {
  index.exists = index.exists && sequence.past + index.token < sequence.total;
  const int64_t offset = index.exists ? new_offset(p, sequence, index) : kUnmapped;
  read_head<T, kDim>(p, sequence, index, [&](int column, const Vector<T>& chunk) {
    if (offset != kUnmapped && column < p.head_size)
      store_in_cache(p, index.part == Part::value, index.head, offset, column, chunk);
  });
}

inline constexpr int kQueriesAtOnce = 4;

// Moves `count` query heads of one key-value head, from `first` on, to their places in the output.
template <class T, int kDim>
__device__ void place_queries(const Attention& p, const Sequence& sequence, HeadIndex first, int count) {
  using Rule = ChunkRule<T, kDim>;
  const int token = sequence.first + first.token;
  const T* const from =
      static_cast<const T*>(p.query.data) + p.query.strides(sequence.entry, first.head, token);
  T* const to = static_cast<T*>(p.output) + p.output_strides(sequence.entry, first.head, token);
#pragma unroll 1
  for (int column = threadIdx.x % Rule::kLanes * kChunk; column < kDim; column += Rule::kStep) {
    for (int i = 1; i < count && first.exists && column < p.head_size; ++i)
      prefetch(from + i * p.query.strides.head + column);
    const Rule rule(p, sequence, first, column);
    auto elements = rule.load(from);
    const auto factors = rule.factors();
#pragma unroll 1
    for (int i = 0; i < kQueriesAtOnce; ++i) {
      const auto next = i + 1 < count ? rule.load(from + (i + 1) * p.query.strides.head) : elements;
      const Vector<T> chunk = rule.apply(factors, elements);
      if (first.exists && i < count && column < p.head_size)
        store_vector(to + i * p.output_strides.head + column, chunk);
      elements = next;
    }
  }
}

}  // namespace spillway::cuda
