// The formats of ONNX Runtime's own operators, whose scales and zero points are in tensors of their own.
// `unpack` gives the codes alone. Weight: scale * kUnit * (code - the zero point, or kZero without any).
#pragma once

#include "formats/group.h"

namespace spillway::blocks {

struct Planar {
  static constexpr int kElements = kGroup;
  static constexpr float kUnit = 1;
  static constexpr bool kHasZeroPoints = false;
  static constexpr bool kHasByteScales = false;  // E4M3 or E8M0; else they are float32 or a half type
};

// A row is one stream of bits.
template <int kBits>
struct Integers : Planar {
  static constexpr int kId = -kBits, kBytes = 4 * kBits, kCodeBits = kBits, kZero = 1 << (kBits - 1);
  static constexpr bool kHasZeroPoints = true;

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    return bit_stream<kBits, kBytes>(row + group * kBytes);
  }
};

struct INT2 : Integers<2> {
  static constexpr const char* kName = "int2";
};

struct INT3 : Integers<3> {
  static constexpr const char* kName = "int3";
};

struct INT4 : Integers<4> {
  static constexpr const char* kName = "int4";

  SPILLWAY_SHARED static NibbleGroup unpack(const uint8_t* row, int group) {
    NibbleGroup out{Integers::unpack(row, group)};
    load_words<4, 16>(row + group * kBytes, out.nibbles);
    return out;
  }
};

struct INT8 : Integers<8> {
  static constexpr const char* kName = "int8";
};

// As prepacked for CUTLASS on sm_80. The rows of a bundle take turns with one block each. Within 16 bytes,
// code 8a + 2w + b is field a of 16-bit half b of word w.
template <int kBits>
struct PrepackedIntegers : Integers<kBits> {
  static constexpr int kId = -10 - kBits, kElements = 64, kBytes = 8 * kBits, kBundle = 16 / kBits;

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    constexpr int kWords = kBits == 8 ? 8 : 4;
    uint32_t words[kWords];
    load_words<kWords, 16>(row + group * 4 * kBits / 16 * 16, words);
    CodeGroup out;
    for (int i = 0; i < 8; ++i) {
      const int bit = i / 2 * kBits, pair = bit / 16 * 4 + i % 2 * 2;
      const uint32_t byte = kBits == 2 ? group & 1 : bit / 8 % 2;
      out.codes[i] = choose_bytes(words[pair], words[pair + 1], 0x6420 + byte * 0x1111) >> bit % 8 &
                     ((1 << kBits) - 1) * 0x01010101u;
    }
    return out;
  }
};

struct INT2_SM80 : PrepackedIntegers<2> {
  static constexpr const char* kName = "prepacked int2";
};

struct INT4_SM80 : PrepackedIntegers<4> {
  static constexpr const char* kName = "prepacked int4";
};

struct INT8_SM80 : PrepackedIntegers<8> {
  static constexpr const char* kName = "prepacked int8";
};

// A stream of E2M1 nibbles.
struct FP4 : Planar {
  static constexpr int kId = -24, kBytes = 16, kCodeBits = 5, kZero = kE2M1Zero;
  static constexpr const char* kName = "fp4";
  static constexpr float kUnit = 0.5f;
  static constexpr bool kHasByteScales = true;

  SPILLWAY_SHARED static CodeGroup unpack(const uint8_t* row, int group) {
    constexpr NibbleTable kTable = e2m1_table();
    uint32_t words[4];
    load_words<4, 16>(row + group * kBytes, words);
    CodeGroup out;
    for (int i = 0; i < 8; ++i) out.codes[i] = kTable(words[i / 2], i % 2);
    return out;
  }
};

// E4M3 bytes.
struct FP8 : Planar {
  static constexpr int kId = -28, kElements = 1, kBytes = 1, kCodeBits = 0, kZero = 0;
  static constexpr const char* kName = "fp8";

  SPILLWAY_SHARED static Float8Group unpack(const uint8_t* row, int group) {
    Float8Group out;
    load_words<8, 16>(row + group * kGroup, out.words);
    return out;
  }
};

}  // namespace spillway::blocks
