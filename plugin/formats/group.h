// The unit in which every kernel reads weights: 32 neighbours of one row.
#pragma once

#include <cstring>

#include "base/dtype.h"

namespace spillway {

inline constexpr int kGroup = 32;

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

// Copies `kWords` words. The host takes any address; the device one aligned to `kAlignment` bytes.
template <int kWords, int kAlignment>
SPILLWAY_SHARED void load_words(const uint8_t* from, uint32_t* to) {
#ifdef __CUDA_ARCH__
  if constexpr (kAlignment % 16 == 0 && kWords % 4 == 0) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
  } else {
    const uint32_t skew = reinterpret_cast<uintptr_t>(from) % 4;
    const auto* words = reinterpret_cast<const uint32_t*>(from - skew);
    uint32_t low = words[0];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t high = i + 1 < kWords || skew ? words[i + 1] : 0;
      to[i] = __funnelshift_r(low, high, skew * 8);
      low = high;
    }
  }
#else
  memcpy(to, from, kWords * 4);
#endif
}

SPILLWAY_SHARED float load_f16(const uint8_t* from) {
#ifdef __CUDA_ARCH__
  return f16_to_float(*reinterpret_cast<const uint16_t*>(from));
#else
  return f16_to_float(static_cast<uint16_t>(from[0] | from[1] << 8));
#endif
}

}  // namespace spillway
