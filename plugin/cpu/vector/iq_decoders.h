// The decoders of formats/iq_blocks.h.
#pragma once

#include "cpu/vector/decoder.h"

namespace spillway::cpu {
namespace {

template <>
struct Decoder<blocks::IQ4_NL> {
  static constexpr int kSpan = 32;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    return look_up(blocks::iq4_table(), paired_nibbles(chunk + 2, 18, v));
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    return centred(eight_f16(chunk, 18), 128);
  }
};

template <>
struct Decoder<blocks::IQ4_XS> {
  static constexpr int kSpan = 32;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    return look_up(blocks::iq4_table(), paired_nibbles(chunk + 8, 16, v));
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const EightWords scales = fields<4>(load<uint32_t>(chunk + 4)) | fields<2>(load<uint16_t>(chunk + 2))
                                                                         << 4;
    return centred((to_eight(scales) - 32) * eight_f16(chunk), 128);
  }
};

// The integer scales of a grid format's halves [8 * i, 8 * i + 8).
SPILLWAY_INLINE EightWords small_scales(blocks::IQ2_XXS, const uint8_t* chunk, int i) {
  return choose(load<EightWords>(chunk + 2 + 32 * i), EightWords{1, 1, 3, 3, 5, 5, 7, 7}) >> 28;
}
SPILLWAY_INLINE EightWords small_scales(blocks::IQ2_XS, const uint8_t* chunk, int i) {
  return fields<4>(load<uint32_t>(chunk + 66 + 4 * i));
}
SPILLWAY_INLINE EightWords small_scales(blocks::IQ2_S, const uint8_t* chunk, int i) {
  return fields<4>(load<uint32_t>(chunk + 74 + 4 * i));
}
SPILLWAY_INLINE EightWords small_scales(blocks::IQ3_XXS, const uint8_t* chunk, int i) {
  return doubled(load<EightWords>(chunk + 66) >> 28, i);
}
SPILLWAY_INLINE EightWords small_scales(blocks::IQ3_S, const uint8_t* chunk, int i) {
  return doubled(fields<4>(load<uint32_t>(chunk + 106)), i);
}
SPILLWAY_INLINE EightWords small_scales(blocks::IQ1_S, const uint8_t* chunk, int i) {
  return doubled(eight_shorts(chunk + 34) >> 12 & 7, i);
}
SPILLWAY_INLINE EightWords small_scales(blocks::IQ1_M, const uint8_t* chunk, int i) {
  return (EightWords{} + load<uint32_t>(chunk + 48 + 4 * i)) >> EightWords{0, 3, 6, 9, 16, 19, 22, 25} & 7;
}

template <class F>
SPILLWAY_INLINE Scales<16> grid_scales(const uint8_t* chunk, Eight unit) {
  return centred(to_eight(2 * small_scales(F{}, chunk, 0) + 1) * unit,
                 to_eight(2 * small_scales(F{}, chunk, 1) + 1) * unit, F::kZero);
}

// The table entries of vector v.
template <class F>
SPILLWAY_INLINE Words entries(F, const uint8_t* chunk, int v) {
  return from_pieces([&](int i) SPILLWAY_LAMBDA {
    return F::magnitudes(chunk, group_of(v) + i / 4, start_in_group(v) / 8 + i % 4);
  });
}
SPILLWAY_INLINE Words entries(blocks::IQ3_XXS, const uint8_t* chunk, int v) {
  return by_lane([&](int i) { return codebooks::iq3_xxs()[chunk[2 + v * kLanes + i]]; });
}
SPILLWAY_INLINE Words entries(blocks::IQ3_S, const uint8_t* chunk, int v) {
  const auto ninth = load<uint32_t>(chunk + 66 + v * kLanes / 8) >> v * kLanes % 8;
  return by_lane(
      [&](int i) { return codebooks::iq3_s()[chunk[2 + v * kLanes + i] | (ninth >> i & 1) << 8]; });
}

// Each byte holds seven signs. The eighth makes the number of negative weights even.
SPILLWAY_INLINE EightWords with_parity(EightWords sevens) {
  EightWords parity = sevens ^ sevens << 4;
  parity = parity ^ parity << 2;
  return sevens | ((parity ^ parity << 1) & 0x80808080);
}

// From words of 4 × 7 signs.
SPILLWAY_INLINE EightWords unpack_signs(EightWords words) {
  const EightWords halves = (words & 0x3fff) | (words << 2 & 0x3fff0000);
  return with_parity((halves & 0x007f007f) | (halves << 1 & 0x7f007f00));
}

// Of the 16 words at `from`, the even or the odd ones.
SPILLWAY_INLINE EightWords alternate_words(const uint8_t* from, int parity) {
  const EightWords lanes = {0, 1, 2, 3, 4, 5, 6, 7}, places = (2 * lanes + parity) & 7;
  const auto pick_from = [&](int half)
                             SPILLWAY_LAMBDA { return choose(load<Eight>(from + 32 * half), places); };
  return EightWords(select(lanes < 4, pick_from(0), pick_from(1)));
}

// A word for each of the chunk's groups, with a bit for each weight. Most formats have to work them out.
template <class F>
SPILLWAY_INLINE EightWords signs_of(F, const uint8_t* chunk) {
  return load<EightWords>(chunk + (std::is_same_v<F, blocks::IQ2_S> ? 34 : 74));
}
SPILLWAY_INLINE EightWords signs_of(blocks::IQ2_XXS, const uint8_t* chunk) {
  return unpack_signs(alternate_words(chunk + 2, 1));
}
SPILLWAY_INLINE EightWords signs_of(blocks::IQ3_XXS, const uint8_t* chunk) {
  return unpack_signs(load<EightWords>(chunk + 66));
}
SPILLWAY_INLINE EightWords signs_of(blocks::IQ2_XS, const uint8_t* chunk) {
  const EightWords first = alternate_words(chunk + 2, 0), second = alternate_words(chunk + 2, 1);
  return with_parity((first >> 9 & 0x7f) | (first >> 17 & 0x7f00) | (second << 7 & 0x7f0000) |
                     (second >> 1 & 0x7f000000));
}

template <class F>
  requires std::is_base_of_v<blocks::SignedGrid<F>, F>
struct Decoder<F> {
  static constexpr int kSpan = 16;

  // The compiler finds the chunk's signs once for all its vectors.
  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    const EightWords all = signs_of(F{}, chunk);
    uint64_t signs = 0;
    memcpy(&signs, reinterpret_cast<const uint8_t*>(&all) + v * kVectorBytes / 8, kVectorBytes / 8);
    return Words(negate_where(signs, Bytes(entries(F{}, chunk, v))) + F::kZero);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    return grid_scales<F>(chunk, eight_f16(chunk) * F::kUnit);
  }
};

template <class F>
  requires std::is_base_of_v<blocks::TernaryGrid<F>, F>
struct Decoder<F> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    // Each group has 16 more bits: the top three of each entry's number, and the signs of the eighths.
    constexpr bool kSmall = std::is_same_v<F, blocks::IQ1_S>;
    const uint8_t* numbers = chunk + (kSmall ? 2 : 0) + v * kLanes / 2;
    uint32_t rest = 0;
    memcpy(&rest, chunk + (kSmall ? 34 : 32) + 2 * group_of(v), 2 * kVectorGroups);
    const int skipped = start_in_group(v) / 8;  // entries
    const Words codes = from_pieces([&](int i) SPILLWAY_LAMBDA {
      return codebooks::iq1()[numbers[i] | (rest >> (i / 4 * 16 + (skipped + i % 4) * (kSmall ? 3 : 4)) & 7)
                                               << 8];
    });
    const Words sign =
        by_lane([&](int i) { return 1u << (kSmall ? i / 8 * 16 + 15 : (skipped + i / 2) * 4 + 3); });
    return codes | (Words((rest & sign) == 0) & 0x02020202);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    return grid_scales<F>(chunk, F::d(chunk) / 8 - Eight{});
  }
};

}  // namespace
}  // namespace spillway::cpu
