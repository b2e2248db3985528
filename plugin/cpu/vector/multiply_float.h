// Weights of any format, decoded to float32, against float32 activations.
#pragma once

#include "cpu/vector/elementwise.h"
#include "cpu/vector/int4_by_group.h"
#include "cpu/vector/traversal.h"

namespace spillway::cpu {
namespace {

template <class F>
void decode_floats(const Matrix& weights, int row, int column, float* to) {
  const int columns = std::min(kChunk, weights.columns - column);
  if constexpr (std::is_same_v<F, blocks::FP8>) {
    const uint8_t* from = weights.row<F>(row) + column;
    const auto scales = planar_scales<F>(weights, row, column);
    for (int k = 0; k < columns; k += 8)
      store(to + k, eight_e4m3(eight_bytes(from + k)) * scales.scale[k / 128][k / 16 % 8]);
  } else if constexpr (std::is_same_v<F, blocks::F8_E4M3>) {
    const uint8_t* from = weights.row<F>(row) + column;
    for (int k = 0; k < columns; k += 8) store(to + k, eight_e4m3(eight_bytes(from + k)));
  } else if constexpr (F::kCodeBits == 0) {
    const uint8_t* from = weights.row<F>(row) + column * F::kBytes;
    for (int k = 0; k < columns; k += kLanes, from += kLanes * F::kBytes) {
      if constexpr (F::kStored == DType::f32) store(to + k, load<Words>(from));
      if constexpr (F::kStored == DType::f16) store(to + k, widen_f16(from));
      if constexpr (F::kStored == DType::bf16) store(to + k, widen_u16(from) << 16);
    }
  } else {
    constexpr int kSpan = Decoder<F>::kSpan;
    RowReader<F> reader(weights, row);
    const uint8_t* chunk = reader.chunk(column);
    alignas(64) uint8_t codes[kChunk];
    SPILLWAY_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) store(codes + v * kVectorBytes, Decoder<F>::codes(chunk, v));
    const auto scales = reader.scales(chunk, column);
    for (int span = 0; span < columns / kSpan; ++span) {
      const float scale = scales.scale[span / 8][span % 8], offset = scales.offset[span / 8][span % 8];
      for (int i = 0; i < kSpan; i += kLanes) {
        store(to + span * kSpan + i,
              to_floats(widen_u8(codes + place_of<kSpan>(span, i / 16) + i % 16)) * scale + offset);
      }
    }
  }
}

DecodeChunk float_decoder(Format format) {
  return visit(format, []<class F>(F) -> DecodeChunk { return decode_floats<F>; });
}

void decode(const Matrix& weights, int row, int column, float* to) {
  float_decoder(weights.format)(weights, row, column, to);
}

// The words of a row are its weights.
struct FloatTiles : RowsInLanes {
  static constexpr int kWords = kChunk, kTokens = kFloatTokens;

  DecodeChunk decode_exactly;
  DType round_weights;
  const float* const* tokens;

  void decode(const Matrix& weights, int row, int column, float* words) const {
    decode_exactly(weights, row, column, words);
    if (!is_half(round_weights)) return;
    const int columns = std::min(kChunk, weights.columns - column);
    alignas(64) uint16_t halves[kChunk];
    shorten(words, columns, round_weights, halves);
    widen(halves, round_weights, columns, words);
  }

  template <int kCount>
  SPILLWAY_INLINE void accumulate(const TileLine* tile, int first, int column, int columns,
                                  Floats (&sums)[kCount][kPanels]) const {
    const float* x[kCount];
    for (int t = 0; t < kCount; ++t) x[t] = tokens[first + t] + column;
    for (int64_t k = 0; k < columns; ++k) {
      SPILLWAY_UNROLL
      for (int t = 0; t < kCount; ++t) {
        for (int p = 0; p < kPanels; ++p) sums[t][p] += tile[k][p] * x[t][k];
      }
    }
  }
};

SPILLWAY_INLINE Floats multiply_chunk(const float* weights, const float* x, int columns) {
  Floats sums[kGroup / kLanes] = {};
  for (int k = 0; k < columns; k += kGroup) {
    for (int i = 0; i < kGroup; i += kLanes) {
      sums[i / kLanes] += load<Floats>(weights + k + i) * load<Floats>(x + k + i);
    }
  }
  for (int i = 1; i < kGroup / kLanes; ++i) sums[0] += sums[i];
  return sums[0];
}

// For one token. The decoded weights go straight into the sum.
float multiply_int4_row(const Matrix& weights, int row, const float* x, const uint8_t* ahead) {
  const RowReader<Int4ByGroup> reader(weights, row);
  Floats sums[4] = {};
  for (int column = 0; column < weights.columns; column += kChunk) {
    prefetch(ahead + column / 2, kChunk / 2);
    const uint8_t* chunk = reader.chunk(column);
    const Scales<kGroup> scales = reader.scales(chunk, column);
    asm("" : : "r"(&scales) : "memory");  // a load broadcasts them for less than a shuffle does
    SPILLWAY_UNROLL
    for (int group = 0; group < kChunk / kGroup; ++group) {
      if (column + group * kGroup >= weights.columns) break;
      const Words bytes = load_runs_of_16(chunk + group * kGroup / 2, 0);
      SPILLWAY_UNROLL
      for (int first = 0; first < kGroup; first += kLanes) {
        const Words pairs = shuffle_runs(bytes, by_lane([&](int i) { return 0x80808000 + (first + i) / 2; }));
        const Floats codes = to_floats(Ints(pairs >> by_lane([](int i) { return i % 2 * 4; }) & 15));
        const int at = group * kGroup + first;
        sums[at / kLanes % 4] +=
            (codes * scales.scale[0][group] + scales.offset[0][group]) * load<Floats>(x + column + at);
      }
    }
  }
  return total(fold((sums[0] + sums[1]) + (sums[2] + sums[3])));
}

void multiply_float(const Matrix& weights, DType round_weights, const float* const* tokens, Products out) {
  const FloatTiles kernel{{}, float_decoder(weights.format), round_weights, tokens};
  if (out.tokens >= kTileTokens) return multiply_tiles(kernel, weights, out);
  const int64_t chunk_bytes = row_bytes(weights.format, kChunk);
  const Lookahead lookahead(weights);
  const bool is_int4 = Int4ByGroup::describes(weights) && !is_half(round_weights);
  for (int j = 0; j < weights.rows; ++j) {
    const uint8_t* ahead = lookahead.after(j);
    if (is_int4 && RowReader<Int4ByGroup>::has_room(weights, j)) {
      for (int t = 0; t < out.tokens; ++t)
        out.sums[t * out.stride + j] = multiply_int4_row(weights, j, tokens[t], ahead);
      continue;
    }
    Floats sums[kTileTokens] = {};
    for (int k = 0; k < weights.columns; k += kChunk, ahead += chunk_bytes) {
      alignas(64) float decoded[kChunk];
      const int columns = std::min(kChunk, weights.columns - k);
      prefetch(ahead, chunk_bytes);
      kernel.decode(weights, j, k, decoded);
      for (int t = 0; t < out.tokens; ++t) sums[t] += multiply_chunk(decoded, tokens[t] + k, columns);
    }
    for (int t = 0; t < out.tokens; ++t) out.sums[t * out.stride + j] = total(fold(sums[t]));
  }
}

}  // namespace
}  // namespace spillway::cpu
