// Quantized weights against int16 activations with Arm's dot products of bytes; everything else is NEON's.
#define SPILLWAY_TARGET "arch=armv8.2-a+dotprod"

#include "cpu/vector/neon.h"

constexpr int kPanels = 2;

#include "cpu/vector/byte_products.h"

namespace spillway::cpu {
namespace {

// Both factors of a dot product are signed, or neither is. Codes of eight bits meet the high bytes less 128,
// and ByteCodes holds what that takes from a sum.
template <bool kWide>
SPILLWAY_INLINE int8x16_t as_signed(Words codes) {
  return int8x16_t(kWide ? codes ^ 0x80808080 : codes);
}

template <int kSpan>
SPILLWAY_INLINE const int32_t* span_excess(const Int16Chunk& x) {
  return kSpan == kGroup ? x.bytes.group_excess : x.bytes.half_excess;
}

void quantize(const float* row, int columns, Int16Chunk* to) {
  kNeonKernels.quantize(row, columns, to);
  for (; columns > 0; columns -= kChunk, ++to) {
    ByteCodes& bytes = to->bytes;
    for (int half = 0; half < kChunk / 16; ++half) {
      const auto even = load<int8x16_t>(to->codes[0] + 8 * half),
                 odd = load<int8x16_t>(to->codes[1] + 8 * half);
      const int8x16_t high = vtrn2q_s8(even, odd);
      store(bytes.high + 16 * half, high);
      store(bytes.low + 16 * half, vtrn1q_s8(even, odd));
      bytes.half_excess[half] = 128 * vaddlvq_s8(high);
    }
    for (int i = 0; i < kChunk / kGroup; ++i)
      bytes.group_excess[i] = bytes.half_excess[2 * i] + bytes.half_excess[2 * i + 1];
  }
}

template <class F, int kSpan>
struct DotRows {
  static constexpr bool kWide = F::kCodeBits == 8;
  static constexpr int kSpanVectors = kSpan / kVectorBytes;

  // The lanes add up to the span's sum, but for its excess.
  SPILLWAY_INLINE static Ints multiply_span(const Words (&codes)[kSpanVectors], const ByteCodes& x,
                                            int span) {
    Ints high = {};
    SPILLWAY_UNROLL
    for (int v = 0; v < kSpanVectors; ++v)
      high = vdotq_s32(high, as_signed<kWide>(codes[v]), load<int8x16_t>(x.high + span * kSpan + 16 * v));
    Words sums = Words(high) << 8;
    SPILLWAY_UNROLL
    for (int v = 0; v < kSpanVectors; ++v)
      sums = vdotq_u32(sums, uint8x16_t(codes[v]), load<uint8x16_t>(x.low + span * kSpan + 16 * v));
    return Ints(sums);
  }

  // Four spans at a time are summed into a lane each, and scaled together.
  template <int kCount>
  SPILLWAY_INLINE static void multiply(const Matrix& weights, int row, const Int16Chunk* const* tokens,
                                       const uint8_t* ahead, float* to, int stride) {
    RowReader<F> reader(weights, row);
    Floats sums[kCount] = {}, offsets[kCount] = {};
    for (int64_t c = 0; c * kChunk < weights.columns; ++c) {
      prefetch(ahead + c * kChunkBytes<F>, kChunkBytes<F>);
      const auto column = static_cast<int>(c * kChunk);
      const uint8_t* chunk = reader.chunk(column);
      const auto scales = by_span<kSpan>(reader.scales(chunk, column));
      SPILLWAY_UNROLL
      for (int first = 0; first < kChunk / kSpan; first += kLanes) {
        Ints spans[kCount][kLanes];
        SPILLWAY_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          Words codes[kSpanVectors];
          SPILLWAY_UNROLL
          for (int v = 0; v < kSpanVectors; ++v)
            codes[v] = Decoder<F>::codes(chunk, (first + i) * kSpanVectors + v);
          SPILLWAY_UNROLL
          for (int t = 0; t < kCount; ++t) spans[t][i] = multiply_span(codes, tokens[t][c].bytes, first + i);
        }
        SPILLWAY_UNROLL
        for (int t = 0; t < kCount; ++t) {
          const Int16Chunk& x = tokens[t][c];
          Ints products =
              vpaddq_s32(vpaddq_s32(spans[t][0], spans[t][1]), vpaddq_s32(spans[t][2], spans[t][3]));
          if (kWide) products += load<Ints>(span_excess<kSpan>(x) + first) * 256;
          const int half = first / kLanes % 2;
          const Eight all = load<Eight>(x.scale), own = kSpan == kGroup ? all : doubled(all, first / 8);
          sums[t] += to_floats(products) * (scales.scale[first / 8].half(half) * own.half(half));
          offsets[t] += scales.offset[first / 8].half(half) * load<Floats>(span_sums<kSpan>(x) + first);
        }
      }
    }
    SPILLWAY_UNROLL
    for (int t = 0; t < kCount; ++t) to[t * stride] = total({sums[t], offsets[t]});
  }
};

// Adds the products of 16 activations and the four words of codes that each lane's row has for them.
SPILLWAY_INLINE Words dot_words(Words sums, const int8x16_t (&codes)[4], int8x16_t x) {
  const Ints two = vdotq_laneq_s32(vdotq_laneq_s32(Ints(sums), codes[0], x, 0), codes[1], x, 1);
  return Words(vdotq_laneq_s32(vdotq_laneq_s32(two, codes[2], x, 2), codes[3], x, 3));
}

SPILLWAY_INLINE Words dot_words(Words sums, const uint8x16_t (&codes)[4], uint8x16_t x) {
  const Words two = vdotq_laneq_u32(vdotq_laneq_u32(sums, codes[0], x, 0), codes[1], x, 1);
  return vdotq_laneq_u32(vdotq_laneq_u32(two, codes[2], x, 2), codes[3], x, 3);
}

template <int kSpan, bool kWide>
struct DotTiles : ByteTiles<kSpan, 1>, RowsInLanes {
  static constexpr int kTokens = 4;

  // One span against the high bytes, or against the low ones.
  template <bool kHigh, int kCount>
  SPILLWAY_INLINE static void add_products(const TileLine* tile, const Int16Chunk* const (&x)[kCount],
                                           int64_t span, Words (&products)[kCount][kPanels]) {
    using Codes = std::conditional_t<kHigh, int8x16_t, uint8x16_t>;
    tile += span * (kSpan / 4);
    asm("" : "+r"(tile));  // or GCC keeps the codes from one call to the next, and spills
    SPILLWAY_UNROLL
    for (int i = 0; i < kSpan / 16 * kPanels; ++i) {
      const int v = i / kPanels, p = i % kPanels;
      Codes codes[4];
      SPILLWAY_UNROLL
      for (int j = 0; j < 4; ++j) codes[j] = Codes(as_signed < kHigh && kWide > (Words(tile[4 * v + j][p])));
      SPILLWAY_UNROLL
      for (int t = 0; t < kCount; ++t) {
        const uint8_t* own = (kHigh ? x[t]->bytes.high : x[t]->bytes.low) + span * kSpan + 16 * v;
        products[t][p] = dot_words(products[t][p], codes, load<Codes>(own));
      }
    }
  }

  template <int kCount>
  SPILLWAY_INLINE void accumulate(const TileLine* tile, int first, int column, int columns,
                                  Floats (&sums)[kCount][kPanels]) const {
    const Int16Chunk* x[kCount];
    for (int t = 0; t < kCount; ++t) x[t] = this->tokens[first + t] + column / kChunk;
    for (int64_t span = 0; span < columns / kSpan; ++span) {
      Words products[kCount][kPanels];
      SPILLWAY_UNROLL
      for (int t = 0; t < kCount; ++t) {
        for (Words& each : products[t])
          each = Words(vdupq_n_s32(kWide ? span_excess<kSpan>(*x[t])[span] : 0));
      }
      add_products<true>(tile, x, span, products);
      SPILLWAY_UNROLL
      for (int t = 0; t < kCount; ++t) {
        for (Words& each : products[t]) each <<= 8;
      }
      add_products<false>(tile, x, span, products);
      SPILLWAY_UNROLL
      for (int t = 0; t < kCount; ++t) {
        const float scale = x[t]->scale[span / (kGroup / kSpan)], sum = span_sums<kSpan>(*x[t])[span];
        for (int p = 0; p < kPanels; ++p) {
          sums[t][p] += to_floats(Ints(products[t][p])) * (tile[this->kScalesAt + span][p] * scale);
          sums[t][p] += tile[this->kOffsetsAt + span][p] * sum;
        }
      }
    }
  }
};

void multiply_int16(const Matrix& weights, const Int16Chunk* const* tokens, Products out) {
  visit_spans(weights, [&]<class F, int kSpan>(F, std::integral_constant<int, kSpan>) {
    if (out.tokens < kTileTokens) return multiply_rows<DotRows<F, kSpan>>(weights, tokens, out);
    using Tiles = DotTiles<kSpan, DotRows<F, kSpan>::kWide>;
    multiply_tiles(Tiles{{Tiles::template decode_bytes<F>, tokens}}, weights, out);
  });
}

}  // namespace
}  // namespace spillway::cpu

SPILLWAY_END_TARGET

spillway::cpu::Kernels spillway::cpu::dotprod_kernels() {
  Kernels set = kNeonKernels;
  set.name = "dotprod";
  set.quantize = quantize;
  set.multiply_int16 = multiply_int16;
  return set;
}
