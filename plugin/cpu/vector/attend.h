// Attention over tiles of keys, with a running softmax. Keys are transposed, so that each lane holds the
// score of one key, and both products have the same form.
#pragma once

#include "cpu/vector/elementwise.h"
#include "cpu/vector/traversal.h"

namespace spillway::cpu {
namespace {

constexpr int kTileKeys = 64, kKeyVectors = kTileKeys / kLanes;
constexpr int kStripVectors = kLanes / 4;  // of each row of a product, held in registers

// Heads are padded with zeros to `width` vectors, which are whole strips. So are the keys past the last.
struct KeyTile {
  int first, count, width;
  Floats keys[kMaxHeadSize * kKeyVectors];           // [head size, kKeyVectors]
  Floats values[kTileKeys * kMaxHeadSize / kLanes];  // [kTileKeys, width]

  void fill(const HeadCache& cache) {
    const int64_t size = cache.size;
    for (int key = 0; key < kTileKeys; key += kLanes) {
      const int64_t start = (first + key) * size;
      const auto read = [&](const float* rows, int row, int column) {
        Floats part = {};
        if (key + row >= count || column >= size) return part;
        const float* from = rows + start + row * size + column;
        __builtin_prefetch(from + kLanes * size);
        if (column + kLanes <= size) return load<Floats>(from);
        memcpy(&part, from, sizeof(Eight));
        return part;
      };
      for (int row = 0; row < kLanes; ++row) {
        for (int v = 0; v < width; ++v) values[(key + row) * width + v] = read(cache.values, row, v * kLanes);
      }
      for (int column = 0; column < size; column += kLanes) {
        Floats square[kLanes];
        SPILLWAY_UNROLL
        for (int row = 0; row < kLanes; ++row) square[row] = read(cache.keys, row, column);
        transpose(square);
        SPILLWAY_UNROLL
        for (int i = 0; i < kLanes; ++i) keys[(column + i) * kKeyVectors + key / kLanes] = square[i];
      }
    }
  }
};

// A query's softmax so far: `total` and `sums` are relative to exp(peak).
struct Softmax {
  Floats sums[kMaxHeadSize / kLanes], total;
  float peak;
};

// to[r] = to[r] * keep[r] + a[r] * b, where b is [depth, width] vectors. A null `keep` overwrites.
template <int kRows>
SPILLWAY_INLINE void multiply_strips(const float* const (&a)[kRows], const Floats* b, int depth, int width,
                                     const float* keep, Floats* const (&to)[kRows]) {
  for (int strip = 0; strip < width; strip += kStripVectors) {
    Floats sums[kRows * kStripVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      SPILLWAY_UNROLL
      for (int i = 0; i < kRows * kStripVectors; ++i) {
        sums[i] += b[k * width + strip + i % kStripVectors] * a[i / kStripVectors][k];
      }
    }
    SPILLWAY_UNROLL
    for (int i = 0; i < kRows * kStripVectors; ++i) {
      Floats& sum = to[i / kStripVectors][strip + i % kStripVectors];
      sum = keep ? sum * keep[i / kStripVectors] + sums[i] : sums[i];
    }
  }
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
void attend_tile(const Query* queries, Softmax* softmax, int count, const KeyTile& tile, int size,
                 float softcap) {
  for (; count >= kRows; count -= kRows, queries += kRows, softmax += kRows) {
    const int keys = std::min(tile.count, queries[kRows - 1].end - tile.first);
    if (keys <= 0 || queries[0].begin >= tile.first + tile.count) continue;
    Floats scores[kRows][kKeyVectors];
    const float* from[kRows];
    Floats* to[kRows];
    float keep[kRows];
    for (int r = 0; r < kRows; ++r) from[r] = queries[r].values, to[r] = scores[r];
    multiply_strips(from, tile.keys, size, kKeyVectors, nullptr, to);
    for (int r = 0; r < kRows; ++r) {
      keep[r] = weigh(scores[r], queries[r], tile.first, softcap, softmax[r]);
      from[r] = reinterpret_cast<const float*>(scores[r]), to[r] = softmax[r].sums;
    }
    multiply_strips(from, tile.values, keys, tile.width, keep, to);
  }
  if constexpr (kRows > 1) attend_tile<kRows / 2>(queries, softmax, count, tile, size, softcap);
}

void attend(const Query* queries, int count, const HeadCache& cache, float softcap) {
  KeyTile tile;
  tile.width = round_up(ceil_div(cache.size, kLanes), kStripVectors);
  Softmax softmax[kBlockQueries];
  for (int r = 0; r < count; ++r) {
    for (int v = 0; v < tile.width; ++v) softmax[r].sums[v] = Floats{};
    softmax[r].peak = std::max(queries[r].sink, -FLT_MAX);
    softmax[r].total = Floats{queries[r].sink == -INFINITY ? 0.f : 1.f};
  }
  // Tiles lie on a fixed grid, so that a query's result does not depend on the others of its block.
  const int end = queries[count - 1].end;
  for (tile.first = queries[0].begin / kTileKeys * kTileKeys; tile.first < end; tile.first += kTileKeys) {
    tile.count = std::min(kTileKeys, end - tile.first);
    tile.fill(cache);
    attend_tile<4>(queries, softmax, count, tile, cache.size, softcap);
  }
  for (int r = 0; r < count; ++r) {
    const float sum = total(fold(softmax[r].total));
    for (int v = 0; v < tile.width; ++v) softmax[r].sums[v] /= sum;
    memcpy(queries[r].output, softmax[r].sums, cache.size * sizeof(float));
  }
}

}  // namespace
}  // namespace spillway::cpu
