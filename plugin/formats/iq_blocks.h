// GGUF's IQ formats, whose weights come from tables. The build writes those of codebooks.h.
#pragma once

#include "formats/codebooks.h"
#include "formats/group.h"

namespace spillway::blocks {

SPILLWAY_SHARED constexpr NibbleTable iq4_table() {
  return {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 128};
}

// 16 bytes of split nibbles. Weight: step * the nibble's entry.
template <int kAlignment>
SPILLWAY_SHARED auto unpack_iq4(const uint8_t* nibbles, float step) {
  constexpr NibbleTable kTable = iq4_table();
  auto out = kTable.look_up<16, kAlignment>(nibbles);
  out.set(step, 128);
  return out;
}

// An f16 step; the nibbles.
struct IQ4_NL {
  static constexpr int kId = 20, kElements = 32, kBytes = 18, kCodeBits = 8;
  static constexpr const char* kName = "iq4_nl";

  SPILLWAY_SHARED static auto unpack(const uint8_t* row, int group) {
    return unpack_iq4<2>(row + group * kBytes + 2, load_f16(row + group * kBytes));
  }
};

// f16 d; the top two bits of each group's scale, then the low four; the nibbles. Step: d * (scale - 32).
struct IQ4_XS {
  static constexpr int kId = 23, kElements = 256, kBytes = 136, kCodeBits = 8;
  static constexpr const char* kName = "iq4_xs";

  SPILLWAY_SHARED static auto unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * kBytes;
    const int j = group & 7;
    const int scale = (load_word<4>(block + 4) >> 4 * j & 15) | (load_bits<uint16_t>(block + 2) >> 2 * j & 3)
                                                                    << 4;
    return unpack_iq4<4>(block + 8 + 16 * j, load_f16(block) * static_cast<float>(scale - 32));
  }
};

// Blocks of 256 that start with f16 d. Weight: ±magnitude * d * (2 * scale + 1) * kUnit. For group j, F gives
//   magnitudes(block, j, i)    a byte for each of the weights [8 * i, 8 * i + 8)
//   signs(block, j)            a bit for each weight
//   scale(block, j, half)
template <class F>
struct SignedGrid {
  static constexpr int kElements = 256, kCodeBits = 7, kZero = 64;

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * F::kBytes;
    const int j = group & 7;
    const uint32_t signs = F::signs(block, j);
    CodeGroup out;
    for (int i = 0; i < 4; ++i) {
      const uint64_t eight = F::magnitudes(block, j, i);
      for (int word = 0; word < 2; ++word) {
        // Negated in seven bits, a magnitude becomes 128 less it.
        const uint32_t negative = spread<1>(signs >> (8 * i + 4 * word));
        out.codes[2 * i + word] =
            ((static_cast<uint32_t>(eight >> 32 * word) ^ negative * 0x7f) + negative) ^ 0x40404040;
      }
    }
    set_scales(block, j, out);
    return out;
  }

  SPILLWAY_SHARED static void set_scales(const uint8_t* block, int j, CodeGroup& out) {
    for (int half = 0; half < 2; ++half)
      out.set(half, load_f16(block) * F::kUnit * static_cast<float>(2 * F::scale(block, j, half) + 1), kZero);
  }

  // Each byte holds seven signs. The eighth makes the number of negative weights even.
  SPILLWAY_SHARED static uint32_t with_parity(uint32_t sevens) {
    uint32_t parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return sevens | ((parity ^ parity << 1) & 0x80808080);
  }
};

// The IQ2 formats have three magnitudes. So a magnitude's rank and a sign fit in a nibble, and one
// instruction looks up four codes. In place of `signs`, F gives for the weights [8 * i, 8 * i + 8)
//   ranks(block, j, i)          a nibble each, zipped in runs of 4
//   seven_signs(block, j, i)    a bit each for all but the last
//   last_sign(block, j, i)      in the lowest bit; by default, the number of negative weights is even
template <class F>
struct ThreeMagnitudes : SignedGrid<F> {
  static constexpr float kUnit = 0.125f;

  SPILLWAY_SHARED static auto unpack(const uint8_t* row, int group) {
    constexpr uint32_t kZeros = 0x404040, kMagnitudes = 8 | 25 << 8 | 43 << 16;
    const uint8_t* block = row + (group >> 3) * F::kBytes;
    const int j = group & 7;
    ZippedGroup<4> out;
    for (int i = 0; i < 4; ++i) {
      // Of four copies of the signs, 7 bits apart, copy n has those of weights n and n + 4 in place.
      const uint32_t signs = F::seven_signs(block, j, i) * 0x00810204 + (F::last_sign(block, j, i) << 30);
      const uint32_t choice = F::ranks(block, j, i) | (signs & 0x44444444);
      for (int half = 0; half < 2; ++half)
        out.zipped[2 * i + half] =
            choose_bytes(kZeros + kMagnitudes, kZeros - kMagnitudes, choice >> 16 * half);
    }
    out.unzip();
    F::set_scales(block, j, out);
    return out;
  }

  SPILLWAY_SHARED static uint32_t last_sign(const uint8_t* block, int j, int i) {
    return count_ones(F::seven_signs(block, j, i));
  }
};

// f16 d; for each group, four entries' numbers, and a word of 4 × 7 signs under the scale.
struct IQ2_XXS : ThreeMagnitudes<IQ2_XXS> {
  static constexpr int kId = 16, kBytes = 66;
  static constexpr const char* kName = "iq2_xxs";

  SPILLWAY_SHARED static int entry(const uint8_t* block, int j, int i) { return block[2 + 8 * j + i]; }
  SPILLWAY_SHARED static uint64_t magnitudes(const uint8_t* block, int j, int i) {
    return codebooks::iq2_xxs()[entry(block, j, i)];
  }
  SPILLWAY_SHARED static uint32_t ranks(const uint8_t* block, int j, int i) {
    return codebooks::iq2_xxs_ranks()[entry(block, j, i)];
  }
  SPILLWAY_SHARED static uint32_t seven_signs(const uint8_t* block, int j, int i) {
    return load_word<2>(block + 6 + 8 * j) >> 7 * i & 127;
  }
  SPILLWAY_SHARED static int scale(const uint8_t* block, int j, int) { return block[9 + 8 * j] >> 4; }
};

// f16 d; for each eight weights, an entry's nine bits under seven signs; a nibble of scale for each 16.
struct IQ2_XS : ThreeMagnitudes<IQ2_XS> {
  static constexpr int kId = 17, kBytes = 74;
  static constexpr const char* kName = "iq2_xs";

  SPILLWAY_SHARED static uint32_t bits(const uint8_t* block, int j, int i) {
    return load_bits<uint16_t>(block + 2 + 8 * j + 2 * i);
  }
  SPILLWAY_SHARED static uint64_t magnitudes(const uint8_t* block, int j, int i) {
    return codebooks::iq2_xs()[bits(block, j, i) & 511];
  }
  SPILLWAY_SHARED static uint32_t ranks(const uint8_t* block, int j, int i) {
    return codebooks::iq2_xs_ranks()[bits(block, j, i) & 511];
  }
  SPILLWAY_SHARED static uint32_t seven_signs(const uint8_t* block, int j, int i) {
    return bits(block, j, i) >> 9;
  }
  SPILLWAY_SHARED static int scale(const uint8_t* block, int j, int half) {
    return block[66 + j] >> 4 * half & 15;
  }
};

// f16 d; the low bytes of 32 entries' numbers; 32 bytes of signs; the entries' top two bits; 16 nibbles of
// scale.
struct IQ2_S : ThreeMagnitudes<IQ2_S> {
  static constexpr int kId = 22, kBytes = 82;
  static constexpr const char* kName = "iq2_s";

  SPILLWAY_SHARED static int entry(const uint8_t* block, int j, int i) {
    return block[2 + 4 * j + i] | (block[66 + j] << (8 - 2 * i) & 0x300);
  }
  SPILLWAY_SHARED static uint64_t magnitudes(const uint8_t* block, int j, int i) {
    return codebooks::iq2_s()[entry(block, j, i)];
  }
  SPILLWAY_SHARED static uint32_t ranks(const uint8_t* block, int j, int i) {
    return codebooks::iq2_s_ranks()[entry(block, j, i)];
  }
  SPILLWAY_SHARED static uint32_t seven_signs(const uint8_t* block, int j, int i) {
    return block[34 + 4 * j + i] & 127;
  }
  SPILLWAY_SHARED static uint32_t last_sign(const uint8_t* block, int j, int i) {
    return block[34 + 4 * j + i] >> 7;
  }
  SPILLWAY_SHARED static int scale(const uint8_t* block, int j, int half) {
    return block[74 + j] >> 4 * half & 15;
  }
};

// f16 d; the numbers of 64 entries of four weights; for each group, a word of 4 × 7 signs under the scale.
struct IQ3_XXS : SignedGrid<IQ3_XXS> {
  static constexpr int kId = 18, kBytes = 98;
  static constexpr const char* kName = "iq3_xxs";
  static constexpr float kUnit = 0.25f;

  SPILLWAY_SHARED static uint64_t magnitudes(const uint8_t* block, int j, int i) {
    const auto four = [&](int n) -> uint64_t { return codebooks::iq3_xxs()[block[2 + 8 * j + n]]; };
    return four(2 * i) | four(2 * i + 1) << 32;
  }
  SPILLWAY_SHARED static uint32_t signs(const uint8_t* block, int j) {
    return with_parity(spread<7>(load_word<2>(block + 66 + 4 * j)));
  }
  SPILLWAY_SHARED static int scale(const uint8_t* block, int j, int) { return block[69 + 4 * j] >> 4; }
};

// f16 d; the low bytes of 64 entries' numbers, then their ninth bits; 32 bytes of signs; 8 nibbles of scale.
struct IQ3_S : SignedGrid<IQ3_S> {
  static constexpr int kId = 21, kBytes = 110;
  static constexpr const char* kName = "iq3_s";
  static constexpr float kUnit = 1;

  SPILLWAY_SHARED static uint64_t magnitudes(const uint8_t* block, int j, int i) {
    const auto four = [&](int n) -> uint64_t {
      return codebooks::iq3_s()[block[2 + 8 * j + n] | (block[66 + j] << (8 - n) & 0x100)];
    };
    return four(2 * i) | four(2 * i + 1) << 32;
  }
  SPILLWAY_SHARED static uint32_t signs(const uint8_t* block, int j) {
    return load_word<2>(block + 74 + 4 * j);
  }
  SPILLWAY_SHARED static int scale(const uint8_t* block, int j, int) {
    return block[106 + j / 2] >> (j % 2 * 4) & 15;
  }
};

// Weight: d * (2 * scale + 1) * (an entry's -1, 0 or 1, ± 1/8). Counted in eighths from -9/8, that is a code.
// F gives eight(block, j, i), the codes [8 * i, 8 * i + 8) of group j; scale(block, j, half); and d(block).
template <class F>
struct TernaryGrid {
  static constexpr int kElements = 256, kCodeBits = 5, kZero = 9;

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * F::kBytes;
    CodeGroup out;
    for (int i = 0; i < 4; ++i) {
      const uint64_t codes = F::eight(block, group & 7, i);
      out.codes[2 * i] = static_cast<uint32_t>(codes),
                    out.codes[2 * i + 1] = static_cast<uint32_t>(codes >> 32);
    }
    for (int half = 0; half < 2; ++half) {
      const int scale = F::scale(block, group & 7, half);
      out.set(half, F::d(block) / 8 * static_cast<float>(2 * scale + 1), kZero);
    }
    return out;
  }

  SPILLWAY_SHARED static uint64_t entry(int number, bool lowered) {
    return codebooks::iq1()[number] | (lowered ? 0 : 0x0202020202020202);
  }
};

// f16 d; the low bytes of 32 entries' numbers; for each group, 4 × 3 top bits, 3 of scale and the eighth's
// sign.
struct IQ1_S : TernaryGrid<IQ1_S> {
  static constexpr int kId = 19, kBytes = 50;
  static constexpr const char* kName = "iq1_s";

  SPILLWAY_SHARED static uint64_t eight(const uint8_t* block, int j, int i) {
    const int rest = load_bits<uint16_t>(block + 34 + 2 * j);
    return entry(block[2 + 4 * j + i] | (rest >> 3 * i & 7) << 8, rest >> 15);
  }
  SPILLWAY_SHARED static int scale(const uint8_t* block, int j, int) { return block[35 + 2 * j] >> 4 & 7; }
  SPILLWAY_SHARED static float d(const uint8_t* block) { return load_f16(block); }
};

// The low bytes of 32 entries' numbers; for each, a nibble of 3 top bits and the eighth's sign; four times 16
// bits, with 4 × 3 of scale under a nibble of f16 d.
struct IQ1_M : TernaryGrid<IQ1_M> {
  static constexpr int kId = 29, kBytes = 56;
  static constexpr const char* kName = "iq1_m";

  SPILLWAY_SHARED static uint64_t eight(const uint8_t* block, int j, int i) {
    const int rest = load_bits<uint16_t>(block + 32 + 2 * j) >> 4 * i;
    return entry(block[4 * j + i] | (rest & 7) << 8, rest & 8);
  }
  SPILLWAY_SHARED static int scale(const uint8_t* block, int j, int half) {
    return load_bits<uint16_t>(block + 48 + j / 2 * 2) >> (j % 2 * 6 + half * 3) & 7;
  }
  SPILLWAY_SHARED static float d(const uint8_t* block) {
    uint32_t words[2];
    load_words<2, 4>(block + 48, words);
    const auto pair = [](uint32_t word) { return (word >> 12 & 15) | (word >> 24 & 0xf0); };
    return f16_to_float(static_cast<uint16_t>(pair(words[0]) | pair(words[1]) << 8));
  }
};

}  // namespace spillway::blocks
