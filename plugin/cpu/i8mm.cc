// Many tokens against quantized weights with Arm's products of byte matrices; everything else is dotprod's.
// One instruction multiplies 8 columns of two weight rows and two tokens, into lane 2 * row + token.
#define SPILLWAY_TARGET "arch=armv8.2-a+dotprod+i8mm"

#include "cpu/vector/neon.h"

constexpr int kPanels = 4;

#include "cpu/vector/byte_products.h"

namespace spillway::cpu {
namespace {

// A line of the tile holds two words of two rows: line 2i + j has words 2i and 2i + 1 of a panel's j-th pair.
// With two copies of each scale, that puts it in the lanes of both tokens.
template <int kSpan>
struct MatrixTiles : ByteTiles<kSpan, 2> {
  static constexpr int kTokens = 2, kSteps = kSpan / 8;

  SPILLWAY_INLINE static void arrange(Floats (&square)[kLanes]) {
    const Floats rows[] = {square[0], square[1], square[2], square[3]};
    SPILLWAY_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = join_halves(rows[i % 2 * 2], rows[i % 2 * 2 + 1], i / 2);
  }

  // A lone token is paired with itself.
  template <int kCount>
  SPILLWAY_INLINE void accumulate(const TileLine* tile, int first, int column, int columns,
                                  Floats (&sums)[kCount][kPanels]) const {
    const Int16Chunk &a = this->tokens[first][column / kChunk],
                     &b = this->tokens[first + kCount - 1][column / kChunk];
    Floats pairs[2 * kPanels];
    SPILLWAY_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      pairs[2 * p] = vzip1q_f32(sums[0][p], sums[kCount - 1][p]);
      pairs[2 * p + 1] = vzip2q_f32(sums[0][p], sums[kCount - 1][p]);
    }
    for (int64_t span = 0; span < columns / kSpan; ++span) {
      Words high[kSteps], low[kSteps];
      SPILLWAY_UNROLL
      for (int k = 0; k < kSteps; ++k) {
        const int64_t at = span * kSpan + k / 2 * 16;
        high[k] = join_halves(load<Words>(a.bytes.high + at), load<Words>(b.bytes.high + at), k % 2);
        low[k] = join_halves(load<Words>(a.bytes.low + at), load<Words>(b.bytes.low + at), k % 2);
      }
      const auto of_both = [](float one, float other)
                               SPILLWAY_LAMBDA { return Floats{one, other, one, other}; };
      const int64_t group = span / (kGroup / kSpan);
      const Floats scale = of_both(a.scale[group], b.scale[group]);
      const Floats sum = of_both(span_sums<kSpan>(a)[span], span_sums<kSpan>(b)[span]);
      SPILLWAY_UNROLL
      for (int i = 0; i < 2 * kPanels; ++i) {
        const auto line = [&](int64_t word) SPILLWAY_LAMBDA { return tile[word + i % 2][i / 2]; };
        const auto codes = [&](int k)
                               SPILLWAY_LAMBDA { return uint8x16_t(line(span * (kSpan / 4) + 2 * k)); };
        Ints upper = {};
        SPILLWAY_UNROLL
        for (int k = 0; k < kSteps; ++k) upper = vusmmlaq_s32(upper, codes(k), int8x16_t(high[k]));
        Words products = Words(upper) << 8;
        SPILLWAY_UNROLL
        for (int k = 0; k < kSteps; ++k) products = vmmlaq_u32(products, codes(k), uint8x16_t(low[k]));
        pairs[i] += to_floats(Ints(products)) * (line(this->kScalesAt + 2 * span) * scale);
        pairs[i] += line(this->kOffsetsAt + 2 * span) * sum;
      }
    }
    SPILLWAY_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      sums[kCount - 1][p] = vuzp2q_f32(pairs[2 * p], pairs[2 * p + 1]);
      sums[0][p] = vuzp1q_f32(pairs[2 * p], pairs[2 * p + 1]);
    }
  }
};

void multiply_int16(const Matrix& weights, const Int16Chunk* const* tokens, Products out) {
  if (out.tokens < kTileTokens) return dotprod_kernels().multiply_int16(weights, tokens, out);
  visit_spans(weights, [&]<class F, int kSpan>(F, std::integral_constant<int, kSpan>) {
    using Tiles = MatrixTiles<kSpan>;
    multiply_tiles(Tiles{{Tiles::template decode_bytes<F>, tokens}}, weights, out);
  });
}

}  // namespace
}  // namespace spillway::cpu

SPILLWAY_END_TARGET

spillway::cpu::Kernels spillway::cpu::i8mm_kernels() {
  Kernels set = dotprod_kernels();
  set.name = "i8mm";
  set.multiply_int16 = multiply_int16;
  return set;
}
