// GGUF's plain floats, and its formats with one kind of scale. group.h says what a definition gives.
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

// One E4M3 number a byte. Its scale, if any, is a tensor of its own that multiplies the product.
struct F8_E4M3 {
  static constexpr int kId = 43, kElements = 1, kBytes = 1, kCodeBits = 0;
  static constexpr const char* kName = "f8_e4m3";

  SPILLWAY_SHARED static Float8Group unpack(const uint8_t* row, int group) {
    Float8Group out{.scale = {1, 1}};
    load_words<8, 16>(row + group * kGroup, out.words);
    return out;
  }
};

// f16 d; with a minimum, f16 m; with five bits, a word of the codes' top bits; 16 bytes of split nibbles.
// Weight: d * code + m, or without a minimum d * (code - half of the codes' range).
template <int kBits, bool kHasMinimum>
struct NibbleBlocks {
  static constexpr int kElements = 32, kBytes = 2 + 2 * kHasMinimum + 4 * kBits, kCodeBits = kBits;

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + group * kBytes;
    CodeGroup out = split_nibbles<kBytes % 4 ? 2 : 4>(block + kBytes - 16);
    if constexpr (kBits == 5) {
      const uint32_t fifth = load_word<kBytes % 4 ? 2 : 4>(block + kBytes - 20);
      for (int i = 0; i < 8; ++i) out.codes[i] |= spread<1>(fifth >> 4 * i) << 4;
    }
    out.set(load_f16(block), 1 << (kBits - 1));
    if constexpr (kHasMinimum) out.offset[0] = out.offset[1] = load_f16(block + 2);
    return out;
  }
};

struct Q4_0 : NibbleBlocks<4, false> {
  static constexpr int kId = 2;
  static constexpr const char* kName = "q4_0";
};

struct Q4_1 : NibbleBlocks<4, true> {
  static constexpr int kId = 3;
  static constexpr const char* kName = "q4_1";
};

struct Q5_0 : NibbleBlocks<5, false> {
  static constexpr int kId = 6;
  static constexpr const char* kName = "q5_0";
};

struct Q5_1 : NibbleBlocks<5, true> {
  static constexpr int kId = 7;
  static constexpr const char* kName = "q5_1";
};

// f16 d; 32 signed bytes. Weight: d * byte.
struct Q8_0 {
  static constexpr int kId = 8, kElements = 32, kBytes = 34, kCodeBits = 8;
  static constexpr const char* kName = "q8_0";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + group * kBytes;
    CodeGroup out = bit_stream<8, 2>(block + 2);
    for (uint32_t& word : out.codes) word ^= 0x80808080;
    out.set(load_f16(block), 128);
    return out;
  }
};

// f16 d; a stream of 64 bit pairs. Weight: d * (code - 1).
struct Q2_0 {
  static constexpr int kId = 42, kElements = 64, kBytes = 18, kCodeBits = 2;
  static constexpr const char* kName = "q2_0";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 1) * kBytes;
    CodeGroup out = bit_stream<2, 2>(block + 2 + (group & 1) * 8);
    out.set(load_f16(block), 1);
    return out;
  }
};

// f16 d; a stream of 128 bits. Weight: d for a set bit, else -d. The codes are 2 and 0, around a whole zero.
struct Q1_0 {
  static constexpr int kId = 41, kElements = 128, kBytes = 18, kCodeBits = 2;
  static constexpr const char* kName = "q1_0";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 2) * kBytes;
    CodeGroup out = bit_stream<1, 2>(block + 2 + (group & 3) * 4);
    for (uint32_t& word : out.codes) word *= 2;
    out.set(load_f16(block), 1);
    return out;
  }
};

// Of the 64 bytes at `from`, group j reads bit pair j % 4 of each byte of half j / 4.
template <int kAlignment>
SPILLWAY_SHARED CodeGroup bit_pairs(const uint8_t* from, int j) {
  CodeGroup out = bit_stream<8, kAlignment>(from + j / 4 * 32);
  for (uint32_t& word : out.codes) word = word >> (j % 4 * 2) & 0x03030303;
  return out;
}

// 64 bytes of `bit_pairs`; f16 d. Weight: d * (code - 1).
struct TQ2_0 {
  static constexpr int kId = 35, kElements = 256, kBytes = 66, kCodeBits = 2;
  static constexpr const char* kName = "tq2_0";

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * kBytes;
    CodeGroup out = bit_pairs<2>(block, group & 7);
    out.set(load_f16(block + 64), 1);
    return out;
  }
};

// Runs of 32, 16 and 4 bytes; f16 d. A byte is a fraction in base 3 with five digits, or four in the last
// run, and a run gives the first digit of each of its bytes, then the second. Weight: d * (digit - 1).
struct TQ1_0 {
  static constexpr int kId = 34, kElements = 256, kBytes = 54, kCodeBits = 2;
  static constexpr const char* kName = "tq1_0";

  // Word i of a block's 64 words of codes is a digit of the bytes from this one on.
  SPILLWAY_SHARED static constexpr int byte_of(int i) {
    return i < 40 ? i % 8 * 4 : i < 60 ? 32 + i % 4 * 4 : 48;
  }
  // Multiplying by this brings that digit to the front.
  SPILLWAY_SHARED static constexpr uint32_t power_of(int i) {
    return 0x511b090301 >> 8 * (i < 40 ? i / 8 : i < 60 ? i / 4 - 10 : i - 60) & 0xff;
  }

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    const uint8_t* block = row + (group >> 3) * kBytes;
    CodeGroup out;
    for (int i = 0; i < 8; ++i) {
      const int word = (group & 7) * 8 + i;
      const uint32_t bytes = load_word<2>(block + byte_of(word));
      const auto tripled = [&](uint32_t two) {
        return ((two & 0x00ff00ff) * power_of(word) & 0x00ff00ff) * 3;
      };
      out.codes[i] = choose_bytes(tripled(bytes), tripled(bytes >> 8), 0x7351);
    }
    out.set(load_f16(block + 52), 1);
    return out;
  }
};

// An E8M0 scale; 16 bytes of split nibbles, each an E2M1 number.
struct MXFP4 {
  static constexpr int kId = 39, kElements = 32, kBytes = 17, kCodeBits = 5;
  static constexpr const char* kName = "mxfp4";

  SPILLWAY_SHARED static auto unpack(const uint8_t* row, int group) {
    constexpr NibbleTable kTable = e2m1_table();
    const uint8_t* block = row + group * kBytes;
    auto out = kTable.look_up<16, 1>(block + 1);
    out.set(e8m0_to_float(block[0]) / 2, kE2M1Zero);
    return out;
  }
};

// Four unsigned E4M3 scales, of which 0x7f means zero; then for each 8 bytes of E2M1 numbers, low nibbles
// first.
struct NVFP4 {
  static constexpr int kId = 40, kElements = 64, kBytes = 36, kCodeBits = 5;
  static constexpr const char* kName = "nvfp4";

  SPILLWAY_SHARED static auto unpack(const uint8_t* row, int group) {
    constexpr NibbleTable kTable = e2m1_table();
    const uint8_t* block = row + (group >> 1) * kBytes;
    auto out = kTable.look_up<8, 4>(block + 4 + (group & 1) * 16);
    for (int half = 0; half < 2; ++half) {
      const uint32_t bits = block[(group & 1) * 2 + half];  // as a float16 they are 256 times too small
      out.set(half, bits == 0x7f ? 0 : 128 * f16_to_float((bits & 0x7f) << 7), kE2M1Zero);
    }
    return out;
  }
};

}  // namespace spillway::blocks
