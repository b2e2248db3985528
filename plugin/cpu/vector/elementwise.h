// Conversions and activations.
#pragma once

namespace spillway::cpu {
namespace {

SPILLWAY_INLINE Floats splat(float value) { return value - Floats{}; }

// Both keep a NaN in `values`.
SPILLWAY_INLINE Floats at_most(Floats values, float bound) { return values > bound ? splat(bound) : values; }
SPILLWAY_INLINE Floats at_least(Floats values, float bound) { return values < bound ? splat(bound) : values; }

// Calls `body(a, b, to)` on each vector of `count` elements; the last few pass through padded copies.
template <class From, class To, class Body>
SPILLWAY_INLINE void for_each_vector(const From* a, const From* b, int64_t count, To* to, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(a + i, b + i, to + i);
  if (i == count) return;
  From last_a[kLanes] = {}, last_b[kLanes] = {};
  To last[kLanes];
  memcpy(last_a, a + i, (count - i) * sizeof(From));
  memcpy(last_b, b + i, (count - i) * sizeof(From));
  body(last_a, last_b, last);
  memcpy(to + i, last, (count - i) * sizeof(To));
}

void widen(const void* from, DType type, int64_t count, float* to) {
  struct Half {
    uint8_t bytes[2];  // at any alignment
  };
  const auto* halves = static_cast<const Half*>(from);
  for_each_vector(halves, halves, count, to, [type](const Half* in, const Half*, float* out) {
    store(out, type == DType::f16 ? widen_f16(in) : Floats(widen_u16(in) << 16));
  });
}

void shorten(const float* from, int64_t count, DType type, void* to) {
  for_each_vector(
      from, from, count, static_cast<uint16_t*>(to), [type](const float* in, const float*, void* out) {
        const auto values = load<Floats>(in);
        if (type == DType::f16) return store_f16(out, values);
        const auto bits = Words(values);
        store_u16(out, values != values ? Words{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
      });
}

// Within a few units in the last place from -87 to 88; infinite from a little above that.
SPILLWAY_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
  x = at_most(at_least(x, -87), 89);
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return series * Floats((Words(shifted) + 127) << 23);
}

SPILLWAY_INLINE Floats apply(const Activation& activation, Floats x) {
  switch (activation.kind) {
    case Activation::Kind::relu:
      return at_least(x, 0);
    case Activation::Kind::relu2:
      return at_least(x, 0) * at_least(x, 0);
    case Activation::Kind::gelu:
      return x / (1 + exponential(-1.5957691216f * (x + 0.044715f * x * x * x)));
    case Activation::Kind::silu:
      return at_least(x, -FLT_MAX) / (1 + exponential(-activation.alpha * x));
    case Activation::Kind::sigmoid:
      return 1 / (1 + exponential(-x));
    default:
      return x;
  }
}

void activate(const Activation& activation, const float* gate, const float* up, int count, float* to) {
  for_each_vector(gate, up ? up : gate, count, to, [&](const float* a, const float* b, float* out) {
    if (!up) return store(out, apply(activation, load<Floats>(a)));
    const float limit = activation.limit;
    const Floats linear = at_least(at_most(load<Floats>(b), limit), -limit) + activation.beta;
    const bool after = activation.limit_after;
    const Floats activated = apply(activation, at_most(load<Floats>(a), after ? INFINITY : limit));
    store(out, at_most(activated, after ? limit : INFINITY) * linear);
  });
}

void add_scaled(const float* from, float factor, int count, float* to) {
  for_each_vector<float>(from, to, count, to, [factor](const float* a, const float* b, float* out) {
    store(out, load<Floats>(a) * factor + load<Floats>(b));
  });
}

void quantize(const float* row, int columns, Int16Chunk* to) {
  if (columns % kChunk != 0) to[columns / kChunk] = {};
  for (int k = 0; k < columns; k += kGroup) quantize_group(row + k, to[k / kChunk], k % kChunk / kGroup);
}

}  // namespace
}  // namespace spillway::cpu
