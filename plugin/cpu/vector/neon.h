// The primitives that Arm's instruction sets share. A unit defines SPILLWAY_TARGET, then includes this.
// x86.h and avx2.cc say what each one does. A vector is a single run of 16 bytes, so paired order is the
// plain one, and strides between runs do not matter.
#pragma once

#include <arm_neon.h>

constexpr int kLanes = 4;

#include "cpu/vector/target.h"

// After the types that it is made of.
#include "cpu/vector/eight.h"

namespace spillway::cpu {
namespace {

constexpr bool kShiftsBytes = true;

SPILLWAY_INLINE Words shuffle_runs(Words bytes, Words places) {
  return Words(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(places)));
}

SPILLWAY_INLINE Floats widen_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
SPILLWAY_INLINE Words widen_u16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
SPILLWAY_INLINE Ints widen_u8(const void* from) {
  return Ints(shuffle_runs(Words{load<uint32_t>(from)}, Words{0, 1, 2, 3} | 0x80808000));
}

SPILLWAY_INLINE void store_f16(void* to, Floats values) { store(to, vcvt_f16_f32(values)); }
SPILLWAY_INLINE void store_u16(void* to, Words values) { store(to, vmovn_u32(values)); }

SPILLWAY_INLINE Words load_runs_of_32(const uint8_t* from, int /*stride*/) { return load<Words>(from); }
SPILLWAY_INLINE Words load_runs_of_16(const uint8_t* from, int /*stride*/) { return load<Words>(from); }
SPILLWAY_INLINE Words load_halves(const uint8_t* from, int /*stride*/, int half) {
  return load<Words>(from + 16 * half);
}

template <class Run>
SPILLWAY_INLINE Words from_runs(Run run) {
  return run(0);
}

template <class Piece>
SPILLWAY_INLINE Words from_pieces(Piece piece) {
  return Words(uint64x2_t{piece(0), piece(1)});
}

SPILLWAY_INLINE Words bits_of(Words bytes, int first, int count) {
  const uint8x16_t shifted = uint8x16_t(bytes) >> first;
  return Words(first + count == 8 ? shifted : shifted & static_cast<uint8_t>((1 << count) - 1));
}

SPILLWAY_INLINE Words bits_of(Words bytes, Words first, int count) {
  return bits_of(bytes, static_cast<int>(first[0]), count);
}

SPILLWAY_INLINE Words with_bits(Words codes, int place, Words bytes, Words first, int count) {
  const int shift = place - static_cast<int>(first[0]);
  auto mask = vdupq_n_u8(((1 << count) - 1) << place);
  asm("" : "+w"(mask));  // or GCC makes three instructions of the selection
  return Words(vbslq_u8(mask, uint8x16_t(shift < 0 ? bytes >> -shift : bytes << shift), uint8x16_t(codes)));
}

SPILLWAY_INLINE Words ordered_nibbles(const uint8_t* stream, int v) {
  const auto bytes = load<uint8x16_t>(stream + v / 2 * 16);
  return Words(v % 2 ? vzip2q_u8(bytes & 15, bytes >> 4) : vzip1q_u8(bytes & 15, bytes >> 4));
}

SPILLWAY_INLINE Bytes negate_where(uint64_t bits, Bytes bytes) {
  const Words own = shuffle_runs(Words{static_cast<uint32_t>(bits)}, Words{0, 0, 1, 1} * 0x01010101);
  const auto negative = Bytes(vtstq_u8(uint8x16_t(own), uint8x16_t(vdupq_n_u64(0x8040201008040201))));
  return (bytes ^ negative) - negative;
}

SPILLWAY_INLINE Eight select(EightWords mask, Eight yes, Eight no) {
  return {vbslq_f32(mask.low, yes.low, no.low), vbslq_f32(mask.high, yes.high, no.high)};
}

template <class V>
SPILLWAY_INLINE V choose(V eight, EightWords lanes) {
  const uint8x16x2_t table = {{uint8x16_t(eight.low), uint8x16_t(eight.high)}};
  const EightWords places = lanes * 0x04040404 + 0x03020100;
  return V(EightWords(Words(vqtbl2q_u8(table, uint8x16_t(places.low))),
                      Words(vqtbl2q_u8(table, uint8x16_t(places.high)))));
}

template <class V>
SPILLWAY_INLINE V doubled(V eight, int half) {
  const auto four = Words(eight.half(half));
  return V(EightWords(vzip1q_u32(four, four), vzip2q_u32(four, four)));
}

// All the lanes of a vector lie in one span.
SPILLWAY_INLINE Floats pick(Eight values, Words indices) {
  return vdupq_n_f32(values.half(indices[0] / 4)[indices[0] % 4]);
}

SPILLWAY_INLINE Eight from_halves(uint16x8_t bits) {
  return {vcvt_f32_f16(vget_low_f16(float16x8_t(bits))), vcvt_high_f32_f16(float16x8_t(bits))};
}

SPILLWAY_INLINE Eight spread_f16(Quad bytes, int i) {
  return from_halves(uint16x8_t(bytes)).half(i / 4)[i % 4];
}

SPILLWAY_INLINE Eight eight_f16(const uint8_t* from, int stride) {
  const auto at = [&](int i) { return load<uint16_t>(from + i * stride); };
  return from_halves(uint16x8_t{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)});
}

SPILLWAY_INLINE Eight eight_f16(const uint8_t* from) { return static_cast<float>(load<float16_t>(from)); }
SPILLWAY_INLINE Eight eight_f16_in_order(const uint8_t* from) { return from_halves(load<uint16x8_t>(from)); }

SPILLWAY_INLINE EightWords widen_shorts(uint16x8_t shorts) {
  return {vmovl_u16(vget_low_u16(shorts)), vmovl_high_u16(shorts)};
}

SPILLWAY_INLINE EightWords eight_bytes(const void* from) {
  return widen_shorts(vmovl_u8(load<uint8x8_t>(from)));
}
SPILLWAY_INLINE EightWords eight_shorts(const void* from) { return widen_shorts(load<uint16x8_t>(from)); }
SPILLWAY_INLINE Eight to_eight(EightWords values) {
  return {to_floats(Ints(values.low)), to_floats(Ints(values.high))};
}
SPILLWAY_INLINE Eight eight_e8m0(EightWords bits) { return select(bits == 0, 0x1p-127f, Eight(bits << 23)); }

SPILLWAY_INLINE Eight eight_e4m3(EightWords bits) {
  const uint16x8_t shorts = vuzp1q_u16(uint16x8_t(bits.low), uint16x8_t(bits.high));
  return 256 * from_halves((shorts + (shorts & 0x80)) << 7);
}

SPILLWAY_INLINE Eight eight_int8(Quad bytes, int half) {
  const int16x8_t shorts = half ? vmovl_high_s8(int8x16_t(bytes)) : vmovl_s8(vget_low_s8(int8x16_t(bytes)));
  return {to_floats(vmovl_s16(vget_low_s16(shorts))), to_floats(vmovl_high_s16(shorts))};
}

SPILLWAY_INLINE Eight fold(Floats values) { return {values, Floats{}}; }
SPILLWAY_INLINE float total(Eight values) { return vaddvq_f32(values.low + values.high); }
SPILLWAY_INLINE float greatest(Floats values) { return vmaxvq_f32(values); }

// The first or the second 8 bytes of `a`, then those of `b`.
template <class V>
SPILLWAY_INLINE V join_halves(V a, V b, int half) {
  return V(half ? vzip2q_u64(uint64x2_t(a), uint64x2_t(b)) : vzip1q_u64(uint64x2_t(a), uint64x2_t(b)));
}

SPILLWAY_INLINE void transpose(Floats (&rows)[kLanes]) {
  const Floats pairs[] = {vtrn1q_f32(rows[0], rows[1]), vtrn2q_f32(rows[0], rows[1]),
                          vtrn1q_f32(rows[2], rows[3]), vtrn2q_f32(rows[2], rows[3])};
  SPILLWAY_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = join_halves(pairs[i % 2], pairs[i % 2 + 2], i / 2);
}

}  // namespace
}  // namespace spillway::cpu
