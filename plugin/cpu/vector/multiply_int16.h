// Quantized weights against int16 activations. Over a span of weights that share a scale,
//   sum(weight * x) = scale * x.scale * sum(code * x.code) + offset * sum(x).
#pragma once

#include "cpu/vector/elementwise.h"
#include "cpu/vector/int4_by_group.h"
#include "cpu/vector/traversal.h"

namespace spillway::cpu {
namespace {

// The even and the odd codes of vector v, as 16-bit numbers.
template <class F>
SPILLWAY_INLINE void read_wide_codes(const uint8_t* chunk, int v, Words* even_and_odd) {
  if constexpr (std::is_same_v<F, Int4ByGroup>) {
    for (int parity = 0; parity < 2; ++parity)
      even_and_odd[parity] = Decoder<F>::wide_codes(chunk, v, parity);
  } else {
    const Words codes = Decoder<F>::codes(chunk, v);
    even_and_odd[0] = codes & 0x00ff00ff, even_and_odd[1] = Words(Shorts(codes) >> 8);
  }
}

// A chunk is multiplied in steps. The vectors of one step have the same scales.
template <class F>
struct Int16Steps {
  static constexpr int kSpan = Decoder<F>::kSpan, kShared = kSpan / 16, kSteps = kChunkVectors / kShared;
  using Codes = Words[2 * kShared];

  SPILLWAY_INLINE static void read_step(const uint8_t* chunk, int step, Codes& codes) {
    SPILLWAY_UNROLL
    for (int v = 0; v < kShared; ++v) read_wide_codes<F>(chunk, step * kShared + v, codes + 2 * v);
  }

  SPILLWAY_INLINE static void add_step(const Codes& codes, const Scales<kSpan>& scales, int step,
                                       const Int16Chunk& x, Floats& sum) {
    const SplitCodes& split = kSpan == kGroup ? paired_codes(x) : x.codes;
    DotSums products = {};
    SPILLWAY_UNROLL
    for (int j = 0; j < 2 * kShared; ++j)
      products =
          dot(products, codes[j], load<Words>(split[j % 2] + (step * kShared + j / 2) * kVectorBytes / 2));
    const int half = step * kVectorHalves / 8;
    const Eight own = kSpan == kGroup ? load<Eight>(x.scale) : doubled(load<Eight>(x.scale), half);
    sum += to_floats(by_word(products)) *
           pick(scales.scale[half] * own, span_of_lanes<kSpan>(step * kShared) % 8);
  }
};

#ifdef __x86_64__
// A step is one vector of the stream of nibbles, taken as it lies, without any shuffle. Each run of four
// lanes then has one group.
template <>
struct Int16Steps<Int4ByGroup> {
  static constexpr int kSteps = kChunkVectors / 2;
  using Codes = Words[4];

  SPILLWAY_INLINE static void read_step(const uint8_t* chunk, int step, Codes& codes) {
    auto fours = load<Shorts>(chunk + step * kVectorBytes);
    asm("" : "+v"(fours));  // or GCC loads it four times
    SPILLWAY_UNROLL
    for (int i = 0; i < 4; ++i) codes[i] = Words(fours >> 4 * i & 15);
  }

  SPILLWAY_INLINE static void add_step(const Codes& codes, const Scales<kGroup>& scales, int step,
                                       const Int16Chunk& x, Floats& sum) {
    DotSums products = {};
    SPILLWAY_UNROLL
    for (int i = 0; i < 4; ++i)
      products = dot(products, codes[i], load<Words>(x.quartered[i] + step * kVectorBytes / 2));
    const Words groups = by_lane([&](int i) { return (step * kLanes + i) / 4; });
    sum += to_floats(products) * pick(scales.scale[0] * load<Eight>(x.scale), groups);
  }
};
#endif

template <class F>
struct Int16Rows {
  using Steps = Int16Steps<F>;
  static constexpr int kSpan = Decoder<F>::kSpan;

  SPILLWAY_INLINE static void add_offsets(const Scales<kSpan>& scales, const Int16Chunk& x, Eight& sum) {
    for (int i = 0; i < scales.kCount; ++i)
      sum += scales.offset[i] * load<Eight>(span_sums<kSpan>(x) + 8 * i);
  }

  template <int kCount>
  SPILLWAY_INLINE static void multiply(const Matrix& weights, int row, const Int16Chunk* const* tokens,
                                       const uint8_t* ahead, float* to, int stride) {
    RowReader<F> reader(weights, row);
    Floats sums[kCount][2] = {};
    Eight offsets[kCount] = {};
    const auto add_chunk = [&](int64_t c, const uint8_t* chunk, const Scales<kSpan>& scales) SPILLWAY_LAMBDA {
      prefetch(ahead + c * kChunkBytes<F>, kChunkBytes<F>);
      SPILLWAY_UNROLL
      for (int step = 0; step < Steps::kSteps; ++step) {
        typename Steps::Codes codes;
        Steps::read_step(chunk, step, codes);
        SPILLWAY_UNROLL
        for (int t = 0; t < kCount; ++t)
          Steps::add_step(codes, scales, step, tokens[t][c], sums[t][kCount > 2 ? 0 : step % 2]);
      }
      SPILLWAY_UNROLL
      for (int t = 0; t < kCount; ++t) add_offsets(scales, tokens[t][c], offsets[t]);
    };
    const int chunks = ceil_div(weights.columns, kChunk);
    if constexpr (std::is_same_v<F, Int4ByGroup>) {
      constexpr int kRun = 32;
      for (int first = 0; first < chunks; first += kRun) {
        Scales<kSpan> scales[kRun];
        const int count = std::min(kRun, chunks - first);
        reader.scales_of_run(first, count, scales);
        const uint8_t* const codes = reader.chunk(first * kChunk);
        for (int64_t c = 0; c < count; ++c) add_chunk(first + c, codes + c * kChunkBytes<F>, scales[c]);
      }
    } else {
      for (int64_t c = 0; c < chunks; ++c) {
        const auto column = static_cast<int>(c * kChunk);
        const uint8_t* chunk = reader.chunk(column);
        add_chunk(c, chunk, reader.scales(chunk, column));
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
    Words codes[2];
    read_wide_codes<F>(chunk, v, codes);
    for (int parity = 0; parity < 2; ++parity) store(words + parity * kChunk / 4 + v * kLanes, codes[parity]);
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

template <class F>
void multiply_int16_as(const Matrix& weights, const Int16Chunk* const* tokens, Products out) {
  // Formats with a scale for each group are so quick to decode that doing it twice beats making a tile.
  const int passes = Decoder<F>::kSpan == kGroup ? 2 : 1;
  if (out.tokens <= passes * kRowTokens) return multiply_rows<Int16Rows<F>, kRowTokens>(weights, tokens, out);
  multiply_tiles(Int16Tiles<Decoder<F>::kSpan>{{}, decode_codes<F>, tokens}, weights, out);
}

void multiply_int16(const Matrix& weights, const Int16Chunk* const* tokens, Products out) {
  if (Int4ByGroup::describes(weights))
    return divide_int4_rows(weights, tokens, out, multiply_int16_as<Int4ByGroup>,
                            multiply_int16_as<blocks::INT4>);
  visit(weights.format, [&]<class F>(F) {
    if constexpr (F::kCodeBits > 0) multiply_int16_as<F>(weights, tokens, out);
  });
}

}  // namespace
}  // namespace spillway::cpu
