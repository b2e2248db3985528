// The primitives that AVX2 and AVX-512 share. A unit defines SPILLWAY_TARGET and kLanes, then includes this.
#pragma once

// GCC 12 warns of the undefined vectors inside its own AVX-512 intrinsics.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include "cpu/vector/target.h"

namespace spillway::cpu {
namespace {

// A tile is this many vectors of weight rows; attention holds this many vectors of sums for each query.
constexpr int kPanels = 2, kStripVectors = kLanes / 4;

constexpr bool kShiftsBytes = false;  // each by its own count, in one instruction

using Eight = float __attribute__((vector_size(32)));  // scales, whatever the vector's width
using EightWords = uint32_t __attribute__((vector_size(32)));
using DotSums = Ints;

// What `dot` has added up, with a lane for each word of its operands.
SPILLWAY_INLINE Ints by_word(DotSums sums) { return sums; }

// Bits [first, first + count) of each byte. `first` is a number, or a vector with one for each lane.
SPILLWAY_INLINE Words bits_of(Words bytes, auto first, int count) {
  return bytes >> first & ((1u << count) - 1) * 0x01010101;
}

// The same bits, added to codes that are below 2^place.
SPILLWAY_INLINE Words with_bits(Words codes, int place, Words bytes, auto first, int count) {
  return codes | (bytes >> first << place & ((1u << count) - 1) * 0x01010101 << place);
}

SPILLWAY_INLINE Eight select(auto mask, Eight yes, Eight no) { return mask ? yes : no; }

SPILLWAY_INLINE Eight eight_f16_in_order(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

// Float16 number `i` of the eight in `bytes`, in every lane.
SPILLWAY_INLINE Eight spread_f16(Quad bytes, int i) {
  return _mm256_permutevar8x32_ps(_mm256_cvtph_ps(__m128i(bytes)), _mm256_set1_epi32(i));
}

SPILLWAY_INLINE Eight eight_f16(const uint8_t* from, int stride) {
  const auto at = [&](int i) { return load<int16_t>(from + i * stride); };
  return _mm256_cvtph_ps(_mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)));
}

// One float16, in every lane.
SPILLWAY_INLINE Eight eight_f16(const uint8_t* from) {
  return _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(from)));
}

SPILLWAY_INLINE EightWords eight_bytes(const void* from) {
  return EightWords(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

SPILLWAY_INLINE EightWords eight_shorts(const void* from) {
  return EightWords(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
SPILLWAY_INLINE Eight to_eight(EightWords values) { return _mm256_cvtepi32_ps(__m256i(values)); }
SPILLWAY_INLINE Eight eight_e8m0(EightWords bits) {
  return Eight(bits == 0 ? EightWords{} + (1 << 22) : bits << 23);
}

// By way of float16, which spares float32 arithmetic on subnormal numbers.
SPILLWAY_INLINE Eight eight_e4m3(EightWords bits) {
  const auto halves = __m256i((bits & 0x80) << 8 | (bits & 0x7f) << 7);
  return 256 * _mm256_cvtph_ps(
                   _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

template <class V>
SPILLWAY_INLINE V choose(V eight, EightWords lanes) {
  return V(_mm256_permutevar8x32_ps(Eight(eight), __m256i(lanes)));
}

// The first or the second half of 16 signed bytes.
SPILLWAY_INLINE Eight eight_int8(Quad bytes, int half) {
  const auto all = __m128i(bytes);
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(half ? _mm_unpackhi_epi64(all, all) : all));
}

// Values 4 * half to 4 * half + 3, each of them twice.
template <class V>
SPILLWAY_INLINE V doubled(V eight, int half) {
  return choose(eight, EightWords{0, 0, 1, 1, 2, 2, 3, 3} + 4 * half);
}

SPILLWAY_INLINE float total(Eight values) {
  __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  four += _mm_movehl_ps(four, four);
  return four[0] + four[1];
}

SPILLWAY_INLINE float greatest(Floats values) {
  auto four = load<__m128>(&values);
  for (int i = 4; i < kLanes; i += 4)
    four = _mm_max_ps(four, load<__m128>(reinterpret_cast<float*>(&values) + i));
  four = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return std::max(four[0], four[1]);
}

SPILLWAY_INLINE const SplitCodes& paired_codes(const Int16Chunk& chunk) { return chunk.paired; }

inline void quantize_group(const float* from, Int16Chunk& chunk, int group) {
  __m256i most = _mm256_setzero_si256();
  for (int i = 0; i < 4; ++i) {
    most = _mm256_max_epi32(most, load<__m256i>(from + 8 * i) & _mm256_set1_epi32(0x7fffffff));
  }
  __m128i four = _mm_max_epi32(_mm256_castsi256_si128(most), _mm256_extracti128_si256(most, 1));
  four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  const auto [scale, reciprocal] = group_step(std::max(_mm_cvtsi128_si32(four), _mm_extract_epi32(four, 1)));

  chunk.scale[group] = scale;
  float* const sums = chunk.half_sum + 2 * group;
  for (int half = 0; half < 2; ++half) {
    const __m256i low = _mm256_cvtps_epi32(load<Eight>(from + 16 * half) * reciprocal),
                  high = _mm256_cvtps_epi32(load<Eight>(from + 16 * half + 8) * reciprocal);
    const __m256i by_parity =
        _mm256_broadcastsi128_si256(_mm_setr_epi32(0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a));
    const __m256i split = choose(_mm256_shuffle_epi8(_mm256_packs_epi32(low, high), by_parity),
                                 EightWords{0, 4, 1, 5, 2, 6, 3, 7});
    for (int parity = 0; parity < 2; ++parity) {
      const __m128i codes = parity ? _mm256_extracti128_si256(split, 1) : _mm256_castsi256_si128(split);
      store(chunk.codes[parity] + (group * kGroup + 16 * half) / 2, codes);
      store(chunk.paired[parity] + paired_place(group, half) / 2, codes);
      const __m128i again = _mm_shuffle_epi8(codes, _mm256_castsi256_si128(by_parity));
      for (int i = 0; i < 2; ++i)
        store(chunk.quartered[parity + 2 * i] + (group * kGroup + 16 * half) / 4, int64_t{again[i]});
    }
    sums[half] = scale * total(to_eight(EightWords(low) + EightWords(high)));
  }
  chunk.group_sum[group] = sums[0] + sums[1];
}

}  // namespace
}  // namespace spillway::cpu
