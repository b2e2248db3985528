// The two orders in which weights are read: a row at a time for few tokens, a tile at a time for many.
#pragma once

namespace spillway::cpu {
namespace {

enum class Cache { second = 2, first = 3 };

template <Cache kInto = Cache::first>
SPILLWAY_INLINE void prefetch(const uint8_t* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(from + i, 0, static_cast<int>(kInto));
}

// For prefetching. Interleaved rows count as if they followed each other, which covers the same bytes.
struct RowAddresses {
  const uint8_t* first;
  int64_t bytes, stride;

  explicit RowAddresses(const Matrix& weights) : bytes(weights.row_bytes()), stride(weights.step * bytes) {
    first = weights.parts[kCodes] + weights.first * bytes;
  }

  const uint8_t* operator[](int64_t row) const { return first + row * stride; }
};

// Weights come cold from memory, in runs too short for the hardware to predict. So the reader of one row
// asks for a later row at the same pace.
class Lookahead {
 public:
  explicit Lookahead(const Matrix& weights) : rows_(weights), last_(weights.rows - 1) {
    constexpr int64_t kDistance = 3072;
    distance_ = static_cast<int>(std::min<int64_t>(ceil_div(kDistance, rows_.bytes), weights.rows));
    for (int j = 0; j < distance_; ++j) prefetch(rows_[j], std::min(rows_.bytes, kDistance));
  }

  // The row to prefetch while `row` is read.
  const uint8_t* after(int row) const { return rows_[std::min(row + distance_, last_)]; }

 private:
  const RowAddresses rows_;
  int last_, distance_;
};

// Runs one weight row against `count` tokens, which are at most kMost.
template <class Kernel, int kMost>
SPILLWAY_INLINE void multiply_row(const Matrix& weights, int row, const Int16Chunk* const* tokens, int count,
                                  const uint8_t* ahead, float* to, int stride) {
  if (count >= kMost) return Kernel::template multiply<kMost>(weights, row, tokens, ahead, to, stride);
  if constexpr (kMost > 1) multiply_row<Kernel, kMost - 1>(weights, row, tokens, count, ahead, to, stride);
}

// The kernel's `multiply<kCount>` takes one weight row, decoded once, against up to kMost tokens.
template <class Kernel, int kMost = 2>
void multiply_rows(const Matrix weights, const Int16Chunk* const* tokens, Products out) {
  const Lookahead lookahead(weights);
  // One batch of tokens fits the first cache, and a strip of rows waits for the next batch in the second.
  for (int first = 0; first < weights.rows; first += kTileRows) {
    for (int t = 0; t < out.tokens; t += kMost) {
      float* const sums = out.sums + t * out.stride;
      for (int j = first; j < std::min(first + kTileRows, weights.rows); ++j)
        multiply_row<Kernel, kMost>(weights, j, tokens + t, out.tokens - t, lookahead.after(j), sums + j,
                                    out.stride);
    }
  }
}

// A tile is one chunk of kPanels * kLanes weight rows, decoded into 32-bit words and transposed so that
// each lane belongs to one row: tile[word][panel]. Sums then need no reduction across lanes.
constexpr int kPanelRows = kPanels * kLanes;
static_assert(kTileRows % kPanelRows == 0);

using TileLine = Floats[kPanels];

// Decodes the chunk that starts at `column` into a kernel's words.
using DecodeChunk = void (*)(const Matrix& weights, int row, int column, float* words);

// The kernels that read a tile as described above.
struct RowsInLanes {
  SPILLWAY_INLINE static void arrange(Floats (&square)[kLanes]) { transpose(square); }
};

template <class Kernel>
void transpose_panel(const float (&rows)[kLanes][Kernel::kWords], TileLine* tile, int panel) {
  for (int word = 0; word < Kernel::kWords; word += kLanes) {
    Floats square[kLanes];
    SPILLWAY_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(&rows[i][word]);
    Kernel::arrange(square);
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

// A kernel gives kWords, kTokens, `decode` with the signature of DecodeChunk, `arrange` and `accumulate`.
template <class Kernel>
void multiply_tiles(const Kernel& kernel, const Matrix& weights, Products out) {
  const int64_t chunk_bytes = row_bytes(weights.format, kChunk);
  const RowAddresses rows(weights);
  alignas(64) float decoded[kLanes][Kernel::kWords];
  TileLine tile[Kernel::kWords];
  for (int first = 0; first < weights.rows; first += kPanelRows) {
    for (int column = 0; column < weights.columns; column += kChunk) {
      const int columns = std::min(kChunk, weights.columns - column);
      const int64_t to_next_tile = column + columns < weights.columns
                                       ? chunk_bytes
                                       : kPanelRows * rows.stride - column / kChunk * chunk_bytes;
      for (int j = 0; j < kPanelRows; ++j) {
        // Lanes past the last row repeat it.
        const int row = std::min(first + j, weights.rows - 1);
        prefetch<Cache::second>(rows[row] + column / kChunk * chunk_bytes + to_next_tile, chunk_bytes + 63);
        kernel.decode(weights, row, column, decoded[j % kLanes]);
        if (j % kLanes == kLanes - 1) transpose_panel<Kernel>(decoded, tile, j / kLanes);
      }
      multiply_tile<Kernel::kTokens>(kernel, tile, column, columns,
                                     {out.sums + first, out.stride, out.tokens}, 0);
    }
  }
}

}  // namespace
}  // namespace spillway::cpu
