// Quantized weights against int16 activations. Over a span of weights that share a scale,
//   sum(weight * x) = scale * x.scale * sum(code * x.code) + offset * sum(x).
#pragma once

#include "cpu/vector/elementwise.h"
#include "cpu/vector/row_reader.h"
#include "cpu/vector/traversal.h"

namespace spillway::cpu {
namespace {

// The even or the odd bytes, as 16-bit numbers.
SPILLWAY_INLINE Words widened(Words codes, int parity) {
  return parity ? Words(Shorts(codes) >> 8) : codes & 0x00ff00ff;
}

template <class F>
struct Int16Rows {
  template <int kCount>
  SPILLWAY_INLINE static void multiply(const Matrix& weights, int row, const Int16Chunk* const* tokens,
                                       const uint8_t* ahead, float* to, int stride) {
    constexpr int kSpan = Decoder<F>::kSpan;
    constexpr int kShared = kSpan / 16;  // vectors with the same scales
    RowReader<F> reader(weights, row);
    Floats sums[kCount][2] = {};
    Eight offsets[kCount] = {};
    for (int64_t c = 0; c * kChunk < weights.columns; ++c) {
      prefetch(ahead + c * kChunkBytes<F>, kChunkBytes<F>);
      const auto column = static_cast<int>(c * kChunk);
      const uint8_t* chunk = reader.chunk(column);
      const auto scales = reader.scales(chunk, column);
      SPILLWAY_UNROLL
      for (int i = 0; i < kChunkVectors / kShared; ++i) {
        Words codes[kShared];
        SPILLWAY_UNROLL
        for (int v = 0; v < kShared; ++v) codes[v] = Decoder<F>::codes(chunk, i * kShared + v);
        SPILLWAY_UNROLL
        for (int t = 0; t < kCount; ++t) {
          const Int16Chunk& x = tokens[t][c];
          const SplitCodes& split = kSpan == kGroup ? paired_codes(x) : x.codes;
          DotSums products = {};
          SPILLWAY_UNROLL
          for (int j = 0; j < 2 * kShared; ++j) {
            const int16_t* own = split[j % 2] + (i * kShared + j / 2) * kVectorBytes / 2;
            products = dot(products, widened(codes[j / 2], j % 2), load<Words>(own));
          }
          const int half = i * kVectorHalves / 8;
          const Eight own = kSpan == kGroup ? load<Eight>(x.scale) : doubled(load<Eight>(x.scale), half);
          const Floats scale = pick(scales.scale[half] * own, span_of_lanes<kSpan>(i * kShared) % 8);
          sums[t][i % 2] += to_floats(by_word(products)) * scale;
        }
      }
      SPILLWAY_UNROLL
      for (int t = 0; t < kCount; ++t) {
        for (int i = 0; i < scales.kCount; ++i) {
          offsets[t] += scales.offset[i] * load<Eight>(span_sums<kSpan>(tokens[t][c]) + 8 * i);
        }
      }
    }
    SPILLWAY_UNROLL
    for (int t = 0; t < kCount; ++t) to[t * stride] = total(fold(sums[t][0] + sums[t][1]) + offsets[t]);
  }
};

// The words of a row are its even codes, two to a word, its odd ones, and then its Scales.
template <class F>
void decode_codes(const Matrix& weights, int row, int column, float* words) {
  RowReader<F> reader(weights, row);
  const uint8_t* chunk = reader.chunk(column);
  SPILLWAY_UNROLL
  for (int v = 0; v < kChunkVectors; ++v) {
    const Words codes = Decoder<F>::codes(chunk, v);
    for (int parity = 0; parity < 2; ++parity)
      store(words + parity * kChunk / 4 + v * kLanes, widened(codes, parity));
  }
  const auto scales = reader.scales(chunk, column);
  for (int i = 0; i < scales.kCount; ++i) {
    store(words + kChunk / 2 + 8 * i, scales.scale[i]);
    store(words + kChunk / 2 + 8 * (scales.kCount + i), scales.offset[i]);
  }
}

template <int kSpan>
struct Int16Tiles : RowsInLanes {
  static constexpr int kScalesAt = kChunk / 2, kOffsetsAt = kScalesAt + kChunk / kSpan;
  static constexpr int kWords = kOffsetsAt + kChunk / kSpan, kTokens = kInt16Tokens;

  DecodeChunk decode;
  const Int16Chunk* const* tokens;

  template <int kCount>
  SPILLWAY_INLINE void accumulate(const TileLine* tile, int first, int column, int columns,
                                  Floats (&sums)[kCount][kPanels]) const {
    const Int16Chunk* x[kCount];
    for (int t = 0; t < kCount; ++t) x[t] = tokens[first + t] + column / kChunk;
    for (int64_t span = 0; span < columns / kSpan; ++span) {
      const TileLine* span_codes = tile + place_of<kSpan>(static_cast<int>(span), 0) / 4;
      DotSums products[kCount][kPanels] = {};
      SPILLWAY_UNROLL
      for (int j = 0; j < kSpan / 2; ++j) {
        const int i = j / 2, parity = j % 2;
        const TileLine& codes = span_codes[parity * kChunk / 4 + i / 4 * kLanes + i % 4];
        SPILLWAY_UNROLL
        for (int t = 0; t < kCount; ++t) {
          const Words two = Words{} + load<uint32_t>(x[t]->codes[parity] + span * kSpan / 2 + 2 * i);
          for (int p = 0; p < kPanels; ++p) products[t][p] = dot(products[t][p], Words(codes[p]), two);
        }
      }
      SPILLWAY_UNROLL
      for (int t = 0; t < kCount; ++t) {
        const float scale = x[t]->scale[span / (kGroup / kSpan)], sum = span_sums<kSpan>(*x[t])[span];
        for (int p = 0; p < kPanels; ++p) {
          sums[t][p] += to_floats(by_word(products[t][p])) * (tile[kScalesAt + span][p] * scale);
          sums[t][p] += tile[kOffsetsAt + span][p] * sum;
        }
      }
    }
  }
};

void multiply_int16(const Matrix& weights, const Int16Chunk* const* tokens, Products out) {
  visit(weights.format, [&]<class F>(F) {
    if constexpr (F::kCodeBits > 0) {
      if (out.tokens < kTileTokens) return multiply_rows<Int16Rows<F>>(weights, tokens, out);
      multiply_tiles(Int16Tiles<Decoder<F>::kSpan>{{}, decode_codes<F>, tokens}, weights, out);
    }
  });
}

}  // namespace
}  // namespace spillway::cpu
