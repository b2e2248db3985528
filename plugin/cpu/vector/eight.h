// Eight numbers in two vectors of four. GCC would keep a vector wider than the registers in memory, and
// compare it a lane at a time.
#pragma once

namespace spillway::cpu {
namespace {

template <class Number, class Four>
struct TwoVectors {
  Four low, high;

  TwoVectors() = default;
  SPILLWAY_INLINE TwoVectors(Four first, Four second) : low(first), high(second) {}
  SPILLWAY_INLINE TwoVectors(Number all) : low{all, all, all, all}, high(low) {}
  SPILLWAY_INLINE TwoVectors(Number a, Number b, Number c, Number d, Number e, Number f, Number g, Number h)
      : low{a, b, c, d}, high{e, f, g, h} {}

  // Keeps the bits, as a cast between vectors does.
  template <class Other, class OtherFour>
  SPILLWAY_INLINE explicit TwoVectors(TwoVectors<Other, OtherFour> other)
      : low(Four(other.low)), high(Four(other.high)) {}

  SPILLWAY_INLINE Four half(int i) const { return i ? high : low; }
  SPILLWAY_INLINE Number operator[](int i) const { return reinterpret_cast<const Number*>(this)[i]; }
  SPILLWAY_INLINE Number& operator[](int i) { return reinterpret_cast<Number*>(this)[i]; }

  SPILLWAY_INLINE TwoVectors operator-() const { return {-low, -high}; }
  SPILLWAY_INLINE void operator+=(TwoVectors other) { *this = *this + other; }
  SPILLWAY_INLINE void operator*=(TwoVectors other) { *this = *this * other; }

  // clang-format off
#define SPILLWAY_OPERATOR(op)                                                      \
  SPILLWAY_INLINE friend TwoVectors operator op(TwoVectors a, TwoVectors b) {      \
    return {Four(a.low op b.low), Four(a.high op b.high)};                         \
  }
  SPILLWAY_OPERATOR(+) SPILLWAY_OPERATOR(-) SPILLWAY_OPERATOR(*) SPILLWAY_OPERATOR(/)
  SPILLWAY_OPERATOR(&) SPILLWAY_OPERATOR(|) SPILLWAY_OPERATOR(<<) SPILLWAY_OPERATOR(>>)
  SPILLWAY_OPERATOR(^) SPILLWAY_OPERATOR(==) SPILLWAY_OPERATOR(<)
#undef SPILLWAY_OPERATOR
  // clang-format on
};

using Eight = TwoVectors<float, Floats>;
using EightWords = TwoVectors<uint32_t, Words>;

}  // namespace
}  // namespace spillway::cpu
