// What precedes latent attention, and how its queries and keys reach shared memory.
#pragma once

#include "cuda/attention/share.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {

inline constexpr int kPlaceLatentThreads = 256;

// A block takes one token. It appends the key, normalized and rotated, and writes the queries' rotated
// columns to `rotated`, [tokens, heads, 2 x pairs].
template <class T>
__global__ void __launch_bounds__(kPlaceLatentThreads)
    place_latent_kernel(const __grid_constant__ Attention p, T* rotated) {
  const int token = blockIdx.x, pairs = p.rotary.pairs;
  await_previous();
  const Sequence sequence(p, find_entry(p, [&](int, int start) { return start <= token; }));
  const int own = token - sequence.first;
  if (own < 0 || own >= sequence.tokens) return;

  const int64_t angles = pairs > 0 ? rotary_row(p, sequence, own) * pairs : -1;
  const auto rotate = [&](const T* from, T* to, int pair) {
    const int first = p.rotary.interleaved ? 2 * pair : pair,
              second = first + (p.rotary.interleaved ? 1 : pairs);
    const float x = from[first], y = from[second];
    const float cos = angles < 0 ? 1 : float(static_cast<const T*>(p.rotary.cos)[angles + pair]);
    const float sin = angles < 0 ? 0 : float(static_cast<const T*>(p.rotary.sin)[angles + pair]);
    to[first] = x * cos - y * sin;
    to[second] = y * cos + x * sin;
  };
  const Heads& queries = p.latent.rotating;
  for (int item = threadIdx.x; item < p.heads * pairs; item += kPlaceLatentThreads) {
    const int head = item / pairs;
    rotate(static_cast<const T*>(queries.data) + queries.strides(0, head, token),
           rotated + (int64_t{token} * p.heads + head) * 2 * pairs, item - head * pairs);
  }

  const bool stored = sequence.past + own < sequence.total;
  const int64_t offset = stored ? new_offset(p, sequence, {Part::key, own, 0, true}) : kUnmapped;
  if (offset == kUnmapped) return;
  const T* const key = static_cast<const T*>(p.key.data) + p.key.strides(0, 0, token);
  T* const cached = static_cast<T*>(p.present.keys) + offset;
  const int normalized = p.latent.norm_weight ? p.value_size : 0;
  float squares = 0;
  for (int column = threadIdx.x; column < normalized; column += kPlaceLatentThreads)
    squares += float(key[column]) * float(key[column]);
  const float factor = rsqrtf(__fdividef(row_sum(squares), p.value_size) + p.key.epsilon);
  for (int column = threadIdx.x; column < p.head_size; column += kPlaceLatentThreads) {
    if (const int pair = column - p.rotary.offset; pair < 0 || pair >= 2 * pairs) {
      cached[column] = float(key[column]) * (column < normalized ? factor * p.latent.norm_weight[column] : 1);
    } else if (pair < pairs) {
      rotate(key + p.rotary.offset, cached + p.rotary.offset, pair);
    }
  }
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
