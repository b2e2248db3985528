// Attention over tiles of keys, with a running softmax. Keys are transposed, so that each lane holds the
// score of one key, and both products have the same form.
#pragma once

#include "cpu/vector/elementwise.h"
#include "cpu/vector/traversal.h"

namespace spillway::cpu {
namespace {

constexpr int kTileKeys = kPageTokens, kKeyVectors = kTileKeys / kLanes;

// Asks for the next tile's keys and values a line at a time. Every loop over a tile does a part of that, so
// that memory is never idle while a few queries are computed. Selected keys are not fetched.
class Fetcher {
 public:
  Fetcher(const HeadCache& cache, int64_t first, int64_t count)
      : keys_(cache.keys),
        values_(cache.values),
        at_(count > 0 && !cache.selected ? cache.offset(first) : 0),
        end_(cache.selected ? at_ : at_ + count * cache.size) {}

  SPILLWAY_INLINE void advance() {
    if (at_ >= end_) return;
    for (const float* from : {keys_, values_})
      prefetch<Cache::second>(reinterpret_cast<const uint8_t*>(from + at_), 64);
    at_ += 16;
  }

  SPILLWAY_INLINE void finish() {
    while (at_ < end_) advance();
  }

 private:
  const float *keys_, *values_;
  int64_t at_, end_;
};

struct KeyTile {
  int first, count;
  Floats keys[kMaxLatentSize][kKeyVectors];              // lanes past the last key repeat it
  const float* values;                                   // [count, the cache's size]
  alignas(64) float gathered[kTileKeys * kMaxHeadSize];  // those, if they are not neighbours in the cache

  SPILLWAY_INLINE void fill(const HeadCache& cache, Fetcher& fetcher) {
    HeadCache::Row rows[kTileKeys];
    for (int key = 0; key < kTileKeys; ++key) rows[key] = cache.row(first + std::min(key, count - 1));
    values = cache.selected ? gathered : rows[0].value;
    for (int key = 0; cache.selected && key < count; ++key)
      memcpy(gathered + key * cache.size, rows[key].value, cache.size * sizeof(float));

    for (int key = 0; key < kTileKeys; key += kLanes) {
      for (int column = 0; column < cache.size; column += kLanes) {
        Floats square[kLanes];
        SPILLWAY_UNROLL
        for (int row = 0; row < kLanes; ++row) {
          square[row] = load<Floats>(rows[key + row].key + column);
          if (row % 2 == 0) fetcher.advance();
        }
        transpose(square);
        SPILLWAY_UNROLL
        for (int i = 0; i < kLanes; ++i) keys[column + i][key / kLanes] = square[i];
      }
    }
  }
};

// A query's softmax so far: `total` and `sums` are relative to exp(peak).
struct Softmax {
  Floats sums[kMaxHeadSize / kLanes], total;
  float peak;
};

// to[r] = to[r] * keep[r] + a[r] * b, where b is [depth, width] with rows `pitch` apart. A null `keep`
// overwrites. Columns from `first` on are taken in strips of kVectors, and the rest in narrower ones.
template <int kRows, int kVectors = kStripVectors>
SPILLWAY_INLINE void multiply_strips(const float* const (&a)[kRows], const float* b, int64_t pitch, int depth,
                                     int width, const float* keep, Floats* const (&to)[kRows],
                                     Fetcher& fetcher, int first = 0) {
  for (; first + kVectors * kLanes <= width; first += kVectors * kLanes) {
    Floats sums[kRows * kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      fetcher.advance();
      SPILLWAY_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i] += load<Floats>(b + k * pitch + first + i % kVectors * kLanes) * a[i / kVectors][k];
      }
    }
    SPILLWAY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      Floats& sum = to[i / kVectors][first / kLanes + i % kVectors];
      sum = keep ? sum * keep[i / kVectors] + sums[i] : sums[i];
    }
  }
  if constexpr (kVectors > 1) multiply_strips<kRows, 1>(a, b, pitch, depth, width, keep, to, fetcher, first);
}

// Weights too small to matter are zero, which keeps their products from being subnormal and slow.
SPILLWAY_INLINE Floats weight_of(Floats score) { return score < -60 ? Floats{} : exponential(score); }

// Turns a tile's scores into weights. Returns the factor by which the earlier weights shrink.
SPILLWAY_INLINE float weigh(Floats* scores, const Query& query, int first_key, float softcap,
                            Softmax& softmax) {
  static constexpr int32_t kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Floats peaks = splat(softmax.peak);
  for (int v = 0; v < kKeyVectors; ++v) {
    if (softcap > 0) scores[v] = softcap - 2 * softcap / (exponential(scores[v] * (2 / softcap)) + 1);
    const auto place = Words(load<Ints>(kCounting) + (first_key + v * kLanes - query.begin));
    scores[v] = place < uint32_t(query.end - query.begin) ? scores[v] : splat(-INFINITY);
    peaks = scores[v] > peaks ? scores[v] : peaks;
  }
  const float peak = greatest(peaks), keep = weight_of(splat(softmax.peak - peak))[0];
  softmax.peak = peak;
  softmax.total *= keep;
  for (int v = 0; v < kKeyVectors; ++v) softmax.total += scores[v] = weight_of(scores[v] - peak);
  return keep;
}

// Takes kRows queries at a time, and the rest in smaller batches.
template <int kRows>
void attend_tile(const Query* queries, Softmax* softmax, int count, const KeyTile& tile,
                 const HeadCache& cache, float softcap, Fetcher fetcher) {
  for (; count >= kRows; count -= kRows, queries += kRows, softmax += kRows) {
    const int keys = std::min(tile.count, queries[kRows - 1].end - tile.first);
    if (keys <= 0 || queries[0].begin >= tile.first + tile.count) continue;
    Floats scores[kRows][kKeyVectors];
    const float* from[kRows];
    Floats* to[kRows];
    float keep[kRows];
    for (int r = 0; r < kRows; ++r) from[r] = queries[r].values, to[r] = scores[r];
    multiply_strips(from, reinterpret_cast<const float*>(tile.keys), kTileKeys, cache.size, kTileKeys,
                    nullptr, to, fetcher);
    for (int r = 0; r < kRows; ++r) {
      keep[r] = weigh(scores[r], queries[r], tile.first, softcap, softmax[r]);
      from[r] = reinterpret_cast<const float*>(scores[r]), to[r] = softmax[r].sums;
    }
    multiply_strips(from, tile.values, cache.size, keys, cache.value_size, keep, to, fetcher);
  }
  if constexpr (kRows > 1) attend_tile<kRows / 2>(queries, softmax, count, tile, cache, softcap, fetcher);
}

void attend(const Query* queries, int count, const HeadCache& cache, float softcap) {
  KeyTile tile;
  const int vectors = cache.value_size / kLanes;
  Softmax softmax[kBlockQueries];
  for (int r = 0; r < count; ++r) {
    for (int v = 0; v < vectors; ++v) softmax[r].sums[v] = Floats{};
    softmax[r].peak = std::max(queries[r].sink, -FLT_MAX);
    softmax[r].total = Floats{queries[r].sink == -INFINITY ? 0.f : 1.f};
  }
  // Tiles lie on a fixed grid, so that a query's result does not depend on the others of its block.
  const int end = queries[count - 1].end;
  tile.first = queries[0].begin / kTileKeys * kTileKeys;
  Fetcher(cache, tile.first, std::min(kTileKeys, end - tile.first)).finish();
  for (; tile.first < end; tile.first += kTileKeys) {
    tile.count = std::min(kTileKeys, end - tile.first);
    Fetcher fetcher(cache, tile.first + kTileKeys, std::min(kTileKeys, end - tile.first - kTileKeys));
    tile.fill(cache, fetcher);
    attend_tile<4>(queries, softmax, count, tile, cache, softcap, fetcher);
  }
  for (int r = 0; r < count; ++r) {
    const float sum = total(fold(softmax[r].total));
    for (int v = 0; v < vectors; ++v) softmax[r].sums[v] /= sum;
    memcpy(queries[r].output, softmax[r].sums, cache.value_size * sizeof(float));
    if (queries[r].log_sum) *queries[r].log_sum = softmax[r].peak + logf(sum);
  }
}

}  // namespace
}  // namespace spillway::cpu
