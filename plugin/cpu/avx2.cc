// The primitives of vector/ in AVX2, with FMA and F16C.
#define SPILLWAY_TARGET "avx2,fma,f16c"
constexpr int kLanes = 8;

#include "cpu/vector/x86.h"

namespace spillway::cpu {
namespace {

// How many tokens a tile kernel holds in registers.
constexpr int kInt16Tokens = 4, kFloatTokens = 6;
constexpr int kRowTokens = 4;  // the same for the kernel that reads a row at a time

SPILLWAY_INLINE Floats widen_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
SPILLWAY_INLINE Words widen_u16(const void* from) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
SPILLWAY_INLINE Ints widen_u8(const void* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

SPILLWAY_INLINE void store_f16(void* to, Floats values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

SPILLWAY_INLINE void store_u16(void* to, Words values) {
  const auto words = __m256i(values);
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

SPILLWAY_INLINE Eight fold(Floats values) { return values; }

// A vector of the 32 bytes at `from`, and at every `stride` after it.
SPILLWAY_INLINE Words load_runs_of_32(const uint8_t* from, int /*stride*/) { return load<Words>(from); }

SPILLWAY_INLINE Words load_runs_of_16(const uint8_t* from, int stride) {
  return Words(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}

// The first or the second halves of such runs of 32 bytes.
SPILLWAY_INLINE Words load_halves(const uint8_t* from, int stride, int half) {
  return load_runs_of_16(from + 16 * half, stride);
}

// Vector v of a stream of nibbles, a byte each.
SPILLWAY_INLINE Words ordered_nibbles(const uint8_t* stream, int v) {
  const auto pairs = Shorts(_mm256_cvtepu8_epi16(load<__m128i>(stream + 16 * v)));
  return Words((pairs | pairs << 4) & 0x0f0f);
}

// A vector whose i-th 16 bytes are `run(i)`.
template <class Run>
SPILLWAY_INLINE Words from_runs(Run run) {
  return Words(_mm256_set_m128i(__m128i(run(1)), __m128i(run(0))));
}

// A vector whose i-th 8 bytes are `piece(i)`. Broadcasts from memory and blends leave the shuffle unit free.
template <class Piece>
SPILLWAY_INLINE Words from_pieces(Piece piece) {
  const auto all = [&](int i) SPILLWAY_LAMBDA { return _mm256_set1_epi64x(static_cast<int64_t>(piece(i))); };
  return Words(_mm256_blend_epi32(_mm256_blend_epi32(all(0), all(1), 0x0c),
                                  _mm256_blend_epi32(all(2), all(3), 0xc0), 0xf0));
}

// Each byte of `places` names one of its own run of 16, or with its top bit set, zero.
SPILLWAY_INLINE Words shuffle_runs(Words bytes, Words places) {
  return Words(_mm256_shuffle_epi8(__m256i(bytes), __m256i(places)));
}

// Byte i is negated where bit i is set.
SPILLWAY_INLINE Bytes negate_where(uint64_t bits, Bytes bytes) {
  constexpr uint32_t kEach = 0x01010101, kLow = 0x08040201, kHigh = kLow << 4;
  const auto own =
      Bytes(shuffle_runs(Words{} + static_cast<uint32_t>(bits), Words{0, 0, 1, 1, 2, 2, 3, 3} * kEach));
  const auto bit = Bytes(Words{kLow, kHigh, kLow, kHigh, kLow, kHigh, kLow, kHigh});
  const Bytes negative = (own & bit) == bit;
  return (bytes ^ negative) - negative;
}

SPILLWAY_INLINE Floats pick(Eight values, Words indices) {
  return _mm256_permutevar8x32_ps(values, __m256i(indices));
}

// Adds to each lane its two products of signed 16-bit numbers.
SPILLWAY_INLINE Ints dot(Ints sums, Words a, Words b) {
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sums));  // or GCC postpones all additions, and spills every product
  return sums;
}

SPILLWAY_INLINE void transpose(Floats (&rows)[kLanes]) {
  Floats pairs[kLanes], quads[kLanes];
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  for (int i : {0, 1, 4, 5}) {
    quads[i + i % 2] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
    quads[i + i % 2 + 1] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xee);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

}  // namespace
}  // namespace spillway::cpu

#include "cpu/vector/table.h"

constinit const spillway::cpu::Kernels spillway::cpu::kAvx2Kernels = vector_kernels("avx2");

SPILLWAY_END_TARGET
