// The vector types, and the pragma that lets a unit use its own instructions. The unit defines
// SPILLWAY_TARGET and kLanes first.
//
// The unit is compiled with the baseline's flags, and only what follows the pragma below may use wider
// instructions. All of that has internal linkage, so no wide copy of a shared inline function can reach
// another unit. Every header that other units use too must be included above the pragma.
#pragma once

#include <algorithm>
#include <cfloat>
#include <utility>

#include "cpu/kernels.h"

#define SPILLWAY_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define SPILLWAY_BEGIN_TARGET(list) \
  SPILLWAY_PRAGMA(clang attribute push(__attribute__((target(list))), apply_to = function))
#define SPILLWAY_END_TARGET SPILLWAY_PRAGMA(clang attribute pop)
#else
#define SPILLWAY_BEGIN_TARGET(list) SPILLWAY_PRAGMA(GCC push_options) SPILLWAY_PRAGMA(GCC target(list))
#define SPILLWAY_END_TARGET SPILLWAY_PRAGMA(GCC pop_options)
#endif
#define SPILLWAY_INLINE [[gnu::always_inline]] inline
#define SPILLWAY_LAMBDA __attribute__((always_inline, target(SPILLWAY_TARGET)))
#define SPILLWAY_UNROLL SPILLWAY_PRAGMA(GCC unroll 16)

SPILLWAY_BEGIN_TARGET(SPILLWAY_TARGET)

namespace spillway::cpu {
namespace {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
using UnsignedBytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Quad = uint32_t __attribute__((vector_size(16)));

template <class V>
SPILLWAY_INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
SPILLWAY_INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

SPILLWAY_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// A group's scale and its reciprocal, from the bits of its largest magnitude. Magnitudes are compared as
// integers, which puts infinity and NaN above every number.
SPILLWAY_INLINE std::pair<float, float> group_step(int bits) {
  const float largest = bits < 0x7f800000 ? float_from_bits(bits) : NAN;
  return {largest / kLargestCode, largest >= kSmallestMagnitude ? kLargestCode / largest : 0};
}

// In paired order, vectors 2i and 2i + 1 hold the first and the second halves of the same groups, so their
// products can add up before they are scaled. Those groups are all even or all odd, as nibbles of a byte are.
constexpr int kVectorHalves = kLanes / 4;

constexpr int first_paired_group(int v) { return v / 4 * 2 * kVectorHalves + v / 2 % 2; }

// Where the 16 codes of half of a group start.
constexpr int paired_place(unsigned group, int half) {
  const unsigned v = group / (2 * kVectorHalves) * 4 + group % 2 * 2 + half;
  return static_cast<int>(v * kVectorHalves + group / 2 % kVectorHalves) * 16;
}

}  // namespace
}  // namespace spillway::cpu
