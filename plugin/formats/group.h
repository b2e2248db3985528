// The unit in which every kernel reads weights: 32 neighbours of one row. A format's definition gives
//   kId, kName            GGUF's type number, or a negative one of ours; and its name in lower case
//   kElements, kBytes     the size of one block
//   kCodeBits             how many bits a code can take; 0 for floating-point weights
//   unpack(row, group)    the weights [32 * group, 32 * group + 32) of the row that starts at `row`
#pragma once

#include <bit>
#include <cstring>

#include "base/dtype.h"

namespace spillway {

inline constexpr int kGroup = 32;

// Byte i of the result is the byte of `low` (0 to 3) or `high` (4 to 7) that nibble i of `choice` names.
// Adding 8 to a nibble fills the byte with the named one's top bit.
SPILLWAY_SHARED uint32_t choose_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t chosen = 0;
#ifdef __CUDA_ARCH__  // __byte_perm would mask `choice` first
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(low), "r"(high), "r"(choice));
#else
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const uint32_t byte = (uint64_t{high} << 32 | low) >> (choice & 7) * 8 & 0xff;
    chosen |= (choice & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
#endif
  return chosen;
}

// Weight i is scale[i / 16] * code(i) + offset[i / 16].
struct CodeGroup {
  uint32_t codes[kGroup / 4];  // one unsigned byte a weight, in order
  float scale[2];
  float offset[2];

  SPILLWAY_SHARED float operator[](int i) const {
    const uint32_t word = codes[i / 4];
#ifdef __CUDA_ARCH__
    // Placing the byte in the mantissa of 2^23 is much cheaper than an integer conversion.
    const float code = __uint_as_float(__byte_perm(word, 0x4b000000u, 0x7440 + i % 4)) - 0x1p23f;
#else
    const float code = static_cast<float>(word >> (i % 4 * 8) & 0xff);
#endif
    return scale[i / 16] * code + offset[i / 16];
  }

  // These make the weights of one half, or of both, step * (code - zero).
  SPILLWAY_SHARED void set(int half, float step, float zero) {
    scale[half] = step, offset[half] = -zero * step;
  }
  SPILLWAY_SHARED void set(float step, float zero) { set(0, step, zero), set(1, step, zero); }
};

// A group whose codes were a stream of nibbles, which the GPU can also read as they are.
struct NibbleGroup : CodeGroup {
  uint32_t nibbles[kGroup / 8];
};

// A group whose codes were found in another order, which the GPU can also read as it is. Each two runs of
// kRun weights alternate: with runs of 4, the order is 0 4 1 5 2 6 3 7, 8 12 9 13 and so on.
template <int kRun>
struct ZippedGroup : CodeGroup {
  uint32_t zipped[kGroup / 4];

  SPILLWAY_SHARED static constexpr int place(int weight) {
    return weight / (2 * kRun) * 2 * kRun + weight % kRun * 2 + weight / kRun % 2;
  }

  // Fills `codes`. Where nothing reads those, the compiler drops this.
  SPILLWAY_SHARED void unzip() {
    for (int i = 0; i < kGroup / 4; ++i) {
      const int first = place(4 * i);
      codes[i] = choose_bytes(zipped[first / 4], zipped[first / 4 + 1], first % 2 ? 0x7531 : 0x6420);
    }
  }
};

// Weights stored as plain floating-point numbers.
template <DType kType>
struct FloatGroup {
  uint32_t words[kGroup * size_of(kType) / 4];

  SPILLWAY_SHARED float operator[](int i) const {
    if constexpr (kType == DType::f32) {
      return float_from_bits(words[i]);
    } else {
      const auto bits = static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
      return kType == DType::f16 ? f16_to_float(bits) : bf16_to_float(bits);
    }
  }
};

// Weight i is scale[i / 16] times an E4M3 number.
struct Float8Group {
  uint32_t words[kGroup / 4];
  float scale[2];

  SPILLWAY_SHARED float operator[](int i) const {
    return scale[i / 16] * e4m3_to_float(static_cast<uint8_t>(words[i / 4] >> (i % 4 * 8)));
  }

  SPILLWAY_SHARED void set(int half, float step, float /*zero*/) { scale[half] = step; }
};

// Copies `kWords` words. The host takes any address; the device one aligned to `kAlignment` bytes.
// Each word moves down by `shift`, under 8 bits, which is free where it is unaligned. Any bits may move in.
template <int kWords, int kAlignment>
SPILLWAY_SHARED void load_words(const uint8_t* from, uint32_t* to, int shift = 0) {
#ifdef __CUDA_ARCH__
  if constexpr (kAlignment % 16 == 0 && kWords % 4 == 0) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
      to[i] = four.x >> shift, to[i + 1] = four.y >> shift, to[i + 2] = four.z >> shift,
      to[i + 3] = four.w >> shift;
    }
  } else {
    const uint32_t skew = kAlignment % 4 == 0 ? 0 : reinterpret_cast<uintptr_t>(from) % 4;
    const auto* words = reinterpret_cast<const uint32_t*>(from - skew);
    uint32_t low = words[0];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t high = i + 1 < kWords || skew ? words[i + 1] : 0;
      to[i] = __funnelshift_r(low, high, skew * 8 + shift);
      low = high;
    }
  }
#else
  memcpy(to, from, kWords * 4);
  for (int i = 0; i < kWords; ++i) to[i] >>= shift;
#endif
}

template <int kAlignment>
SPILLWAY_SHARED uint32_t load_word(const uint8_t* from) {
  if constexpr (kAlignment == 2)
    return load_bits<uint16_t>(from) | uint32_t{load_bits<uint16_t>(from + 2)} << 16;
  uint32_t word;
  load_words<1, kAlignment>(from, &word);
  return word;
}

SPILLWAY_SHARED float load_f16(const uint8_t* from) { return f16_to_float(load_bits<uint16_t>(from)); }

SPILLWAY_SHARED uint32_t count_ones(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

// The four lowest fields of `bits`, a byte each.
template <int kBits>
SPILLWAY_SHARED uint32_t spread(uint32_t bits) {
  constexpr uint32_t kField = (1 << kBits) - 1, kPair = (1 << 2 * kBits) - 1;
  bits &= (1u << 4 * kBits) - 1;
  if constexpr (kBits == 1) return bits * 0x00204081 & 0x01010101;
  bits = (bits & kPair) | (bits << (16 - 2 * kBits) & kPair << 16);
  return (bits & kField * 0x00010001) | (bits << (8 - kBits) & kField * 0x01000100);
}

// The first 16 codes are the low nibbles of 16 bytes, and the others the high ones.
template <int kAlignment>
SPILLWAY_SHARED CodeGroup split_nibbles(const uint8_t* from) {
  CodeGroup out;
  load_words<4, kAlignment>(from, out.codes);
  for (int i = 0; i < 4; ++i) {
    out.codes[i + 4] = out.codes[i] >> 4 & 0x0f0f0f0f;
    out.codes[i] &= 0x0f0f0f0f;
  }
  return out;
}

// Codes of kBits each that follow one another, lowest bits first.
template <int kBits, int kAlignment>
SPILLWAY_SHARED CodeGroup bit_stream(const uint8_t* from) {
  CodeGroup out;
  uint32_t words[kBits + 1] = {};
  load_words<kBits, kAlignment>(from, words);
  for (int i = 0; i < 8; ++i) {
    const uint32_t word = words[i * kBits / 8];
    if constexpr (kBits == 8) {
      out.codes[i] = word;
    } else if constexpr (kBits == 4) {
      out.codes[i] = choose_bytes(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, i % 2 ? 0x7362 : 0x5140);
    } else {
      const uint64_t both = uint64_t{words[i * kBits / 8 + 1]} << 32 | word;
      out.codes[i] = spread<kBits>(static_cast<uint32_t>(both >> (i * kBits * 4 % 32)));
    }
  }
  return out;
}

// The codes for which the 16 values of a nibble stand.
struct NibbleTable {
  uint32_t words[4] = {};

  constexpr NibbleTable(const int (&values)[16], int zero) {
    for (int i = 0; i < 16; ++i) words[i / 4] |= static_cast<uint32_t>(values[i] + zero) << (i % 4 * 8);
  }

  // Those of the four low (0) or high (1) nibbles of a word.
  SPILLWAY_SHARED uint32_t operator()(uint32_t nibbles, int half) const {
    // Where no code has its top bit set, each half of the table gives 0 for a nibble of the other.
    if (((words[0] | words[1] | words[2] | words[3]) & 0x80808080) == 0) {
      return choose_bytes(words[0], words[1], nibbles >> 16 * half) +
             choose_bytes(words[2], words[3], (nibbles ^ 0x88888888) >> 16 * half);
    }
    const uint32_t place = (nibbles & 0x77777777) >> 16 * half;
    const uint32_t side = ((nibbles >> 1 & 0x44444444) | 0x32103210) >> 16 * half;
    return choose_bytes(choose_bytes(words[0], words[1], place), choose_bytes(words[2], words[3], place),
                        side);
  }

  // Of 16 bytes. In each kRun of them, the low nibbles come before the high ones.
  template <int kRun, int kAlignment>
  SPILLWAY_SHARED ZippedGroup<kRun> look_up(const uint8_t* from) const {
    uint32_t nibbles[4];
    load_words<4, kAlignment>(from, nibbles);
    ZippedGroup<kRun> out;
    for (int i = 0; i < 8; ++i) out.zipped[i] = (*this)(nibbles[i / 2], i % 2);
    out.unzip();
    return out;
  }
};

// E2M1 numbers, doubled.
inline constexpr int kE2M1Zero = 12;
SPILLWAY_SHARED constexpr NibbleTable e2m1_table() {
  return {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, kE2M1Zero};
}

}  // namespace spillway
