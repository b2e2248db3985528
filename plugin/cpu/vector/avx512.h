// The primitives of vector/ in AVX-512 with VNNI. avx2.cc says what each one does.
#pragma once

constexpr int kLanes = 16;

#include "cpu/vector/x86.h"

namespace spillway::cpu {
namespace {

constexpr int kInt16Tokens = 6, kFloatTokens = 8, kRowTokens = 4;

SPILLWAY_INLINE Floats widen_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
SPILLWAY_INLINE Words widen_u16(const void* from) {
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}
SPILLWAY_INLINE Ints widen_u8(const void* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }

SPILLWAY_INLINE void store_f16(void* to, Floats values) {
  store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

SPILLWAY_INLINE void store_u16(void* to, Words values) { store(to, _mm512_cvtepi32_epi16(__m512i(values))); }

SPILLWAY_INLINE Eight fold(Floats values) {
  return _mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1);
}

SPILLWAY_INLINE Words load_runs_of_32(const uint8_t* from, int stride) {
  if (stride == 32) return load<Words>(from);
  if (stride == 0) return Words(_mm512_broadcast_i64x4(load<__m256i>(from)));
  return Words(
      _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(from)), load<__m256i>(from + stride), 1));
}

SPILLWAY_INLINE Words load_runs_of_16(const uint8_t* from, int stride) {
  __m512i runs = _mm512_broadcast_i32x4(load<__m128i>(from));
  for (int i = 1; i < 4 && stride != 0; ++i) {
    runs = _mm512_mask_broadcast_i32x4(runs, 0xf << 4 * i, load<__m128i>(from + i * stride));
  }
  return Words(runs);
}

SPILLWAY_INLINE Words load_halves(const uint8_t* from, int stride, int half) {
  const auto a = __m512i(load_runs_of_32(from, stride)),
             b = __m512i(load_runs_of_32(from + 2 * stride, stride));
  return Words(half ? _mm512_shuffle_i64x2(a, b, 0xdd) : _mm512_shuffle_i64x2(a, b, 0x88));
}

SPILLWAY_INLINE Words ordered_nibbles(const uint8_t* stream, int v) {
  const auto pairs = Shorts(_mm512_cvtepu8_epi16(load<__m256i>(stream + 32 * v)));
  return Words((pairs | pairs << 4) & 0x0f0f);
}

template <class Run>
SPILLWAY_INLINE Words from_runs(Run run) {
  __m512i runs = _mm512_broadcast_i32x4(__m128i(run(0)));
  SPILLWAY_UNROLL
  for (int i = 1; i < 4; ++i) runs = _mm512_mask_broadcast_i32x4(runs, 0xf << 4 * i, __m128i(run(i)));
  return Words(runs);
}

template <class Piece>
SPILLWAY_INLINE Words from_pieces(Piece piece) {
  const auto all = [&](int i) SPILLWAY_LAMBDA { return _mm256_set1_epi64x(static_cast<int64_t>(piece(i))); };
  const auto four = [&](int i) SPILLWAY_LAMBDA {
    return _mm256_blend_epi32(_mm256_blend_epi32(all(i), all(i + 1), 0x0c),
                              _mm256_blend_epi32(all(i + 2), all(i + 3), 0xc0), 0xf0);
  };
  return Words(_mm512_inserti64x4(_mm512_castsi256_si512(four(0)), four(4), 1));
}

SPILLWAY_INLINE Words shuffle_runs(Words bytes, Words places) {
  return Words(_mm512_shuffle_epi8(__m512i(bytes), __m512i(places)));
}

SPILLWAY_INLINE Bytes negate_where(uint64_t bits, Bytes bytes) {
  return Bytes(_mm512_mask_sub_epi8(__m512i(bytes), bits, __m512i{}, __m512i(bytes)));
}

SPILLWAY_INLINE Floats pick(Eight values, Words indices) {
  return _mm512_permutexvar_ps(__m512i(indices), _mm512_castps256_ps512(values));
}

SPILLWAY_INLINE Ints dot(Ints sums, Words a, Words b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

SPILLWAY_INLINE void transpose(Floats (&rows)[kLanes]) {
  // Four perfect shuffles of the rows exchange the four bits of the row with those of the column.
  const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
  SPILLWAY_UNROLL
  for (int round = 0; round < 4; ++round) {
    Floats next[kLanes];
    SPILLWAY_UNROLL
    for (int i = 0; i < 8; ++i) {
      next[2 * i] = _mm512_permutex2var_ps(rows[i], __m512i(low), rows[i + 8]);
      next[2 * i + 1] = _mm512_permutex2var_ps(rows[i], __m512i(high), rows[i + 8]);
    }
    SPILLWAY_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

}  // namespace
}  // namespace spillway::cpu
