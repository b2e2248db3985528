// GGUF's K formats: blocks of 256 weights, with a float16 scale over small integer ones.
#pragma once

#include "formats/simple_blocks.h"

namespace spillway::blocks {

// For each 16 weights, a byte with a scale in its low nibble and a minimum in its high one; 64 bytes of
// `bit_pairs`; f16 d; f16 dmin. Weight: d * scale * code - dmin * minimum.
struct Q2_K {
  static constexpr int kId = 10, kElements = 256, kBytes = 84, kCodeBits = 2;
  static constexpr const char* kName = "q2_k";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * kBytes;
    CodeGroup out = bit_pairs<4>(block + 16, group & 7);
    for (int half = 0; half < 2; ++half) {
      const int both = block[(group & 7) * 2 + half];
      out.scale[half] = load_f16(block + 80) * static_cast<float>(both & 15);
      out.offset[half] = -load_f16(block + 82) * static_cast<float>(both >> 4);
    }
    return out;
  }
};

// 32 bytes whose bit j is the third bit of group j's codes; 64 bytes of `bit_pairs`; 12 bytes of scales; f16
// d. Scale s, of 16 weights, is nibble s / 8 of byte s % 8 under bit pair s / 4 of byte 8 + s % 4. Weight: d
// * (scale - 32) * (code - 4).
struct Q3_K {
  static constexpr int kId = 11, kElements = 256, kBytes = 110, kCodeBits = 3;
  static constexpr const char* kName = "q3_k";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * kBytes;
    const int j = group & 7;
    CodeGroup out = bit_pairs<2>(block + 32, j);
    uint32_t third[8];
    load_words<8, 2>(block, third);
    for (int i = 0; i < 8; ++i) out.codes[i] |= (third[i] >> j & 0x01010101) << 2;
    for (int half = 0; half < 2; ++half) {
      const int s = 2 * j + half;
      const int scale = (block[96 + s % 8] >> (s / 8 * 4) & 15) | (block[104 + s % 4] >> (s / 4 * 2) & 3)
                                                                      << 4;
      out.set(half, load_f16(block + 108) * static_cast<float>(scale - 32), 4);
    }
    return out;
  }
};

// Q4_K and Q5_K start with f16 d, f16 dmin and a 6-bit scale and minimum for each of eight groups.
// Groups 0-3 have theirs in the low bits of bytes 4-7 and 8-11. Groups 4-7 take their top two bits from
// the top of those bytes, and their low four from the nibbles of bytes 12-15.
// Weight: d * scale * code - dmin * minimum. Two groups share 32 bytes of `nibbles`, the first one low.
SPILLWAY_SHARED CodeGroup unpack_k_nibbles(const uint8_t* block, const uint8_t* nibbles, int j) {
  CodeGroup out;
  load_words<8, 16>(nibbles + j / 2 * 32, out.codes);
  for (uint32_t& word : out.codes) word = word >> (j % 2 * 4) & 0x0f0f0f0f;
  uint32_t head[4];
  load_words<4, 16>(block, head);
  const uint32_t a = head[1] >> (j % 4 * 8), b = head[2] >> (j % 4 * 8), c = head[3] >> (j % 4 * 8);
  const uint32_t scale = j < 4 ? a & 63 : (c & 15) | (a >> 2 & 48);
  const uint32_t minimum = j < 4 ? b & 63 : (c >> 4 & 15) | (b >> 2 & 48);
  out.scale[0] = out.scale[1] = f16_to_float(static_cast<uint16_t>(head[0])) * static_cast<float>(scale);
  out.offset[0] = out.offset[1] =
      -f16_to_float(static_cast<uint16_t>(head[0] >> 16)) * static_cast<float>(minimum);
  return out;
}

// The 16-byte head; 128 bytes of nibbles.
struct Q4_K {
  static constexpr int kId = 12, kElements = 256, kBytes = 144, kCodeBits = 4;
  static constexpr const char* kName = "q4_k";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * kBytes;
    return unpack_k_nibbles(block, block + 16, group & 7);
  }
};

// The 16-byte head; 32 bytes whose bit j is the fifth bit of group j's codes; 128 bytes of nibbles.
struct Q5_K {
  static constexpr int kId = 13, kElements = 256, kBytes = 176, kCodeBits = 5;
  static constexpr const char* kName = "q5_k";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * kBytes;
    CodeGroup out = unpack_k_nibbles(block, block + 48, group & 7);
    uint32_t fifth[8];
    load_words<8, 16>(block + 16, fifth);
    for (int i = 0; i < 8; ++i) out.codes[i] |= (fifth[i] >> (group & 7) & 0x01010101) << 4;
    return out;
  }
};

// 128 bytes of low nibbles; 64 of high bit pairs; a signed scale for each 16 weights; f16 d.
// In each half of the block, group q of four reads nibble q / 2 of 32-byte run q % 2, and bit pair q.
// Weight: d * scale * (code - 32).
struct Q6_K {
  static constexpr int kId = 14, kElements = 256, kBytes = 210, kCodeBits = 6;
  static constexpr const char* kName = "q6_k";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * kBytes;
    const int j = group & 7, half = j >> 2, q = j & 3;
    CodeGroup out;
    uint32_t pairs[8];
    load_words<8, 2>(block + half * 64 + q % 2 * 32, out.codes, q / 2 * 4);
    load_words<8, 2>(block + 128 + half * 32, pairs, q * 2);
    for (int i = 0; i < 8; ++i) out.codes[i] = (out.codes[i] & 0x0f0f0f0f) | (pairs[i] << 4 & 0x30303030);
    const float d = load_f16(block + 208);
    for (int i = 0; i < 2; ++i)
      out.set(i, d * static_cast<float>(static_cast<int8_t>(block[192 + 2 * j + i])), 32);
    return out;
  }
};

}  // namespace spillway::blocks
