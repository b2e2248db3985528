// The two orders in which weights are read: a row at a time for few tokens, a tile at a time for many.
#pragma once

namespace spillway::cpu {
namespace {

enum class Cache { second = 2, first = 3 };

template <Cache kInto = Cache::first>
SPILLWAY_INLINE void prefetch(const uint8_t* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(from + i, 0, static_cast<int>(kInto));
}

// Weights come cold from memory, in runs too short for the hardware to predict. So the reader of one row
// asks for a later row at the same pace.
class Lookahead {
 public:
  explicit Lookahead(const Matrix& weights) : weights_(weights) {
    constexpr int64_t kDistance = 3072;
    const int64_t bytes = row_bytes(weights.format, weights.columns);
    rows_ = static_cast<int>(std::min<int64_t>(ceil_div(kDistance, bytes), weights.rows));
    for (int j = 0; j < rows_; ++j)
      prefetch(weights.data + j * weights.row_stride, std::min(bytes, kDistance));
  }

  // In bytes, from a place in `row` to the one to prefetch.
  int64_t distance(int row) const { return row + rows_ < weights_.rows ? rows_ * weights_.row_stride : 0; }

 private:
  const Matrix& weights_;
  int rows_;
};

// A tile is one chunk of kPanels * kLanes weight rows, decoded into 32-bit words and transposed so that
// each lane belongs to one row: tile[word][panel]. Sums then need no reduction across lanes.
constexpr int kPanels = 2, kPanelRows = kPanels * kLanes;
static_assert(kTileRows % kPanelRows == 0);

using TileLine = Floats[kPanels];

// Decodes the chunk at `from`, of a row with `columns_left` more columns, into a kernel's words.
using DecodeChunk = void (*)(const uint8_t* from, int columns_left, float* words);

template <int kWords>
void transpose_panel(const float (&rows)[kLanes][kWords], TileLine* tile, int panel) {
  for (int word = 0; word < kWords; word += kLanes) {
    Floats square[kLanes];
    SPILLWAY_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(&rows[i][word]);
    transpose(square);
    SPILLWAY_UNROLL
    for (int i = 0; i < kLanes; ++i) tile[word + i][panel] = square[i];
  }
}

// Runs `kernel` on tokens [first, out.tokens), kTokens at a time and the rest in smaller batches.
template <int kTokens, class Kernel>
void multiply_tile(const Kernel& kernel, const TileLine* tile, int column, int columns, Products out,
                   int first) {
  for (; first + kTokens <= out.tokens; first += kTokens) {
    float* at = out.sums + first * out.stride;
    Floats sums[kTokens][kPanels];
    SPILLWAY_UNROLL
    for (int i = 0; i < kTokens * kPanels; ++i) {
      const float* from = at + i / kPanels * out.stride + i % kPanels * kLanes;
      sums[i / kPanels][i % kPanels] = column == 0 ? Floats{} : load<Floats>(from);
    }
    kernel.accumulate(tile, first, column, columns, sums);
    SPILLWAY_UNROLL
    for (int i = 0; i < kTokens * kPanels; ++i) {
      store(at + i / kPanels * out.stride + i % kPanels * kLanes, sums[i / kPanels][i % kPanels]);
    }
  }
  if constexpr (kTokens > 1) multiply_tile<kTokens / 2>(kernel, tile, column, columns, out, first);
}

// A kernel gives kWords, kTokens, `decode` with the signature of DecodeChunk, and `accumulate`.
template <class Kernel>
void multiply_tiles(const Kernel& kernel, const Matrix& weights, Products out) {
  const int64_t chunk_bytes = row_bytes(weights.format, kChunk);
  alignas(64) float decoded[kLanes][Kernel::kWords];
  TileLine tile[Kernel::kWords];
  for (int first = 0; first < weights.rows; first += kPanelRows) {
    for (int column = 0; column < weights.columns; column += kChunk) {
      const int columns = std::min(kChunk, weights.columns - column);
      const int64_t to_next_tile = column + columns < weights.columns
                                       ? chunk_bytes
                                       : kPanelRows * weights.row_stride - column / kChunk * chunk_bytes;
      for (int j = 0; j < kPanelRows; ++j) {
        // Lanes past the last row repeat it.
        const uint8_t* chunk = weights.data + std::min(first + j, weights.rows - 1) * weights.row_stride +
                               column / kChunk * chunk_bytes;
        prefetch<Cache::second>(chunk + to_next_tile, chunk_bytes + 63);
        kernel.decode(chunk, columns, decoded[j % kLanes]);
        if (j % kLanes == kLanes - 1) transpose_panel(decoded, tile, j / kLanes);
      }
      multiply_tile<Kernel::kTokens>(kernel, tile, column, columns,
                                     {out.sums + first, out.stride, out.tokens}, 0);
    }
  }
}

}  // namespace
}  // namespace spillway::cpu
