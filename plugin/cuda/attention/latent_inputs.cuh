// What precedes latent attention, and how its queries and keys reach shared memory.
#pragma once

#include "cuda/attention/share.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {

inline constexpr int kPlaceLatentThreads = 128, kPlaceLatentItems = 2 * kPlaceLatentThreads;

// The rotation of one new token.
template <class T>
class LatentTurn {
 public:
  struct Pair {
    int first, second;  // its columns among those that rotate
    float x, y;         // once rotated

    __device__ void store(T* to) const { to[first] = x, to[second] = y; }
  };

  __device__ LatentTurn(const Attention& p, const Sequence& sequence, int token)
      : rotary_(p.rotary),
        angles_(p.rotary.pairs > 0 ? rotary_row(p, sequence, token) * p.rotary.pairs : -1) {}

  __device__ Pair read(const T* from, int pair) const {
    const int first = rotary_.interleaved ? 2 * pair : pair;
    const int second = first + (rotary_.interleaved ? 1 : rotary_.pairs);
    const float x = from[first], y = from[second];
    const float cos = angles_ < 0 ? 1 : float(static_cast<const T*>(rotary_.cos)[angles_ + pair]);
    const float sin = angles_ < 0 ? 0 : float(static_cast<const T*>(rotary_.sin)[angles_ + pair]);
    return {first, second, x * cos - y * sin, y * cos + x * sin};
  }

 private:
  const Rotary& rotary_;
  const int64_t angles_;
};

// A block appends one token's key, normalized and rotated. A thread has a chunk of it.
template <class T>
__device__ void append_latent_key(const Attention& p, const Sequence& sequence, int own) {
  static_assert(kMaxLatentSize <= kPlaceLatentThreads * kChunk);
  const bool stored = sequence.past + own < sequence.total;
  const int64_t offset = stored ? new_offset(p, sequence, {Part::key, own, 0, true}) : kUnmapped;
  const T* const key = static_cast<const T*>(p.key.data) + p.key.strides(0, 0, sequence.first + own);
  T* const cached = static_cast<T*>(p.present.keys) + offset;
  const int column = threadIdx.x * kChunk, pairs = p.rotary.pairs;
  const bool norms = p.latent.norm_weight && column < p.value_size;
  if (norms) prefetch(p.latent.norm_weight + column);
  const LatentTurn<T> turn(p, sequence, own);
  await_previous();
  if (offset == kUnmapped) return;

  const bool is_plain = column < p.head_size && unsigned(column - p.rotary.offset) >= unsigned(2 * pairs);
  const auto chunk = column < p.head_size ? Loaded<T, kChunk>(key + column) : Loaded<T, kChunk>{};
  Vector<float, kChunk> result;
  float squares = 0;
  for (int i = 0; i < kChunk; ++i) {
    result.at[i] = norms ? chunk[i] * p.latent.norm_weight[column + i] : chunk[i];
    squares += norms ? chunk[i] * chunk[i] : 0;
  }
#pragma unroll 1
  for (int pair = threadIdx.x; pair < pairs; pair += kPlaceLatentThreads)
    turn.read(key + p.rotary.offset, pair).store(cached + p.rotary.offset);
  const float factor = rsqrtf(__fdividef(row_sum(squares), p.value_size) + p.key.epsilon);
  for (float& x : result.at) x *= norms ? factor : 1;
  if (is_plain) store_rounded(cached + column, result);
}

// Blocks (token, 0) append the keys. The others write the queries' rotated columns to `rotated`,
// [tokens, heads, 2 x pairs], and each has kPlaceLatentItems of those pairs.
template <class T>
__global__ void __launch_bounds__(kPlaceLatentThreads)
    place_latent_kernel(const __grid_constant__ Attention p, T* rotated) {
  const int token = blockIdx.x, pairs = p.rotary.pairs;
  if (!p.lengths.settled) await_previous();
  const Sequence sequence(p, find_entry(p, [&](int, int start) { return start <= token; }));
  const int own = token - sequence.first;
  if (own < 0 || own >= sequence.tokens) return await_previous();
  if (blockIdx.y == 0) return append_latent_key<T>(p, sequence, own);

  // A thread has two pairs of one head.
  const int item = (blockIdx.y - 1) * kPlaceLatentItems + 2 * threadIdx.x, head = item / pairs;
  const Heads& queries = p.latent.rotating;
  const T* const from = static_cast<const T*>(queries.data) + queries.strides(0, head, token);
  T* const to = rotated + (int64_t{token} * p.heads + head) * 2 * pairs;
  const LatentTurn<T> turn(p, sequence, own);
  await_previous();
  if (head >= p.heads) return;
  const auto first = turn.read(from, item % pairs), second = turn.read(from, item % pairs + 1);
  first.store(to), second.store(to);
}

// Starts copies into tiles with rows of kMaxLatentSize, by the first Tiles::kThreads threads. Eight of them
// share a row. What the share lacks, in rows or in columns, is zero.
template <class T, class Tiles>
class LatentCopy {
 public:
  __device__ LatentCopy(const Attention& problem, const Share<T, Tiles>& share) : p(problem), share_(share) {}

  template <class Tile>
  __device__ void queries(Tile tile) const {
    const Heads& rotated = p.latent.rotating;
#pragma unroll 1
    for (int row = threadIdx.x / kRowThreads; row < Tiles::kRows; row += kRowStep) {
      const int own = min(row, share_.rows - 1), head = share_.head(own),
                token = share_.sequence.first + share_.token(own);
      const T* const plain = static_cast<const T*>(p.query.data) + p.query.strides(0, head, token);
      const T* const turned = static_cast<const T*>(rotated.data) + rotated.strides(0, head, token);
      copy_row(tile, row, row < share_.rows, [&](int column) {
        const int within = column - p.rotary.offset;
        return within >= 0 && within < 2 * p.rotary.pairs ? turned + within : plain + column;
      });
    }
  }

  template <class Tile>
  __device__ void keys(Tile tile, int first_key) const {
#pragma unroll
    for (int done = 0; done < Tiles::kKeys; done += kRowStep) {
      const int row = done + threadIdx.x / kRowThreads, key = first_key + row;
      const int64_t offset = cache_offset(p, share_.sequence, 0, min(key, share_.keys.end - 1));
      const T* const from = static_cast<const T*>(p.present.keys) + offset;
      copy_row(tile, row, key < share_.keys.end && offset != kUnmapped,
               [&](int column) { return from + column; });
    }
  }

 private:
  static constexpr int kRowThreads = 8, kRowStep = Tiles::kThreads / kRowThreads;
  static_assert(Tiles::kKeys % kRowStep == 0 && kMaxLatentSize % (kRowThreads * kChunk) == 0);

  template <class Tile, class Locate>
  __device__ __forceinline__ void copy_row(Tile tile, int row, bool exists, Locate locate) const {
#pragma unroll
    for (int first = 0; first < kMaxLatentSize; first += kRowThreads * kChunk) {
      const int column = first + threadIdx.x % kRowThreads * kChunk;
      const bool wanted = exists && column < p.head_size;
      copy_async(tile.at(row, column), wanted ? locate(column) : p.present.keys, wanted ? 16 : 0);
    }
  }

  const Attention& p;
  const Share<T, Tiles>& share_;
};

}  // namespace spillway::cuda
