// One definition a weight format, shared by host and device code. A definition gives
//   kId, kName            GGUF's type number, and its name in lower case
//   kElements, kBytes     the size of one block
//   kCodeBits             how many bits a code can take; 0 for plain floats
//   unpack(row, group)    the weights [32 * group, 32 * group + 32) of the row that starts at `row`
#pragma once

#include "formats/group.h"

namespace spillway::blocks {

template <DType kType>
struct Floats {
  static constexpr DType kStored = kType;
  static constexpr int kElements = 1, kBytes = size_of(kType), kCodeBits = 0;

  SPILLWAY_SHARED static FloatGroup<kType> unpack(const uint8_t* row, int group) {
    FloatGroup<kType> out;
    load_words<kGroup * kBytes / 4, 16>(row + group * (kGroup * kBytes), out.words);
    return out;
  }
};

struct F32 : Floats<DType::f32> {
  static constexpr int kId = 0;
  static constexpr const char* kName = "f32";
};

struct F16 : Floats<DType::f16> {
  static constexpr int kId = 1;
  static constexpr const char* kName = "f16";
};

struct BF16 : Floats<DType::bf16> {
  static constexpr int kId = 30;
  static constexpr const char* kName = "bf16";
};

SPILLWAY_SHARED void set_scale(CodeGroup& group, float scale, float offset) {
  group.scale[0] = group.scale[1] = scale;
  group.offset[0] = group.offset[1] = offset;
}

// f16 d; 16 bytes with weights 0-15 in the low nibbles and 16-31 in the high. Weight: d * (code - 8).
struct Q4_0 {
  static constexpr int kId = 2, kElements = 32, kBytes = 18, kCodeBits = 4;
  static constexpr const char* kName = "q4_0";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + group * kBytes;
    CodeGroup out;
    load_words<4, 2>(block + 2, out.codes);
    for (int i = 0; i < 4; ++i) {
      out.codes[i + 4] = out.codes[i] >> 4 & 0x0f0f0f0f;
      out.codes[i] &= 0x0f0f0f0f;
    }
    const float d = load_f16(block);
    set_scale(out, d, -8 * d);
    return out;
  }
};

// f16 d; 32 signed bytes. Weight: d * byte.
struct Q8_0 {
  static constexpr int kId = 8, kElements = 32, kBytes = 34, kCodeBits = 8;
  static constexpr const char* kName = "q8_0";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + group * kBytes;
    CodeGroup out;
    load_words<8, 2>(block + 2, out.codes);
    for (uint32_t& word : out.codes) word ^= 0x80808080;
    const float d = load_f16(block);
    set_scale(out, d, -128 * d);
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
  set_scale(out, f16_to_float(static_cast<uint16_t>(head[0])) * static_cast<float>(scale),
            -f16_to_float(static_cast<uint16_t>(head[0] >> 16)) * static_cast<float>(minimum));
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
    const int j = group & 7, half = j / 4, q = j % 4;
    CodeGroup out;
    uint32_t pairs[8];
    load_words<8, 2>(block + half * 64 + q % 2 * 32, out.codes);
    load_words<8, 2>(block + 128 + half * 32, pairs);
    for (int i = 0; i < 8; ++i) {
      out.codes[i] = (out.codes[i] >> (q / 2 * 4) & 0x0f0f0f0f) | (pairs[i] >> (q * 2) & 0x03030303) << 4;
    }
    const float d = load_f16(block + 208);
    for (int i = 0; i < 2; ++i) {
      out.scale[i] = d * static_cast<float>(static_cast<int8_t>(block[192 + 2 * j + i]));
      out.offset[i] = -32 * out.scale[i];
    }
    return out;
  }
};

}  // namespace spillway::blocks
