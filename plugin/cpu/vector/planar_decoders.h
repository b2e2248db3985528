// The decoders of formats/planar.h, and their scales.
#pragma once

#include "cpu/vector/decoder.h"

namespace spillway::cpu {
namespace {

template <class F>
  requires kIsPlanar<F>
struct Decoder<F> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    constexpr int kBits = 8 * kChunkBytes<F> / kChunk;
    const uint8_t* from = chunk + v * kVectorBytes * kBits / 8;
    if constexpr (kBundle<F> > 1) {
      // Word i of the chunk takes field a = i / 2 of both halves of two words.
      constexpr int kRunWords = 32 / kBits;
      const auto bit = [&](int i) { return (v * kLanes + i) % kRunWords / 2 * kBits; };
      const Words runs = from_runs([&](int run) SPILLWAY_LAMBDA {
        return load<Quad>(chunk + (v * kLanes + 4 * run) / kRunWords * 16);
      });
      const Words bytes = shuffle_runs(
          runs, by_lane([&](int i) { return 0x06040200 + 0x01010101 * (i % 2 * 8 + bit(i) / 8); }));
      return bytes >> by_lane([&](int i) { return bit(i) % 8; }) & ((1 << kBits) - 1) * 0x01010101u;
    } else if constexpr (kBits == 8) {
      return load<Words>(from);
    } else if constexpr (kBits == 4) {
      const Words nibbles = ordered_nibbles(chunk, v);
      return std::is_same_v<F, blocks::FP4> ? look_up(e2m1_table(), nibbles) : nibbles;
    } else if constexpr (kBits == 3) {
      // A run is six bytes. Those of the chunk's second half are the last of the 16 that are loaded.
      const int lead = v < kChunkVectors / 2 ? 0 : 10;
      const Words pairs =
          shuffle_runs(load_runs_of_16(from - lead, 6),
                       by_lane([&](int i) { return 0x80800100 + 0x0101 * (lead + i % 4 * 12 / 8); }));
      return spread_lanes<3>(pairs >> by_lane([](int i) { return i % 2 * 4; }));
    } else {
      return streamed_bit_pairs(from);
    }
  }
};

SPILLWAY_INLINE Eight eight_numbers(const uint8_t* data, DType type, int64_t index) {
  if (type == DType::f16) return eight_f16_in_order(data + 2 * index);
  if (type == DType::bf16) return Eight(eight_shorts(data + 2 * index) << 16);
  if (type == DType::f32) return load<Eight>(data + 4 * index);
  return type == DType::e4m3 ? eight_e4m3(eight_bytes(data + index)) : eight_e8m0(eight_bytes(data + index));
}

// For the end of a tensor, past which a vector would read.
template <class F>
[[gnu::noinline]] Scales<16> scales_one_by_one(const Matrix& weights, int row, int column) {
  Scales<16> out;
  for (int i = 0; i < 16; ++i) {
    const auto [size, zero] =
        weights.step_of<F>(weights.parts[kScales], weights.parts[kZeros], row, column / 16 + i);
    out.scale[i / 8][i % 8] = size, out.offset[i / 8][i % 8] = -zero * size;
  }
  return out;
}

template <class F>
SPILLWAY_INLINE Scales<16> planar_scales(const Matrix& weights, int row, int column) {
  using enum Scaling::Zeros;
  const Scaling& rule = weights.scaling;
  const EightWords lanes = {0, 1, 2, 3, 4, 5, 6, 7};
  Scales<16> out;
  SPILLWAY_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int half = column / 16 + 8 * i, block = half >> rule.block_shift;
    Eight size = F::kUnit - Eight{}, zero = float{F::kZero} - Eight{};
    if (rule.type != DType::undefined) {
      const int64_t index = weights.scale_index(row, block);
      if (index + (rule.zeros == packed ? 40 : 8) > rule.count)
        return scales_one_by_one<F>(weights, row, column);
      size *= eight_numbers(weights.parts[kScales], rule.type, index);
      if (rule.zeros == floats) zero = eight_numbers(weights.parts[kZeros], rule.type, index);
      if (rule.zeros == packed) {
        const int64_t bit = weights.zero_bit(row, block, F::kCodeBits);
        const uint64_t bits = load<uint64_t>(weights.parts[kZeros] + bit / 8) >> bit % 8;
        zero = to_eight(F::kCodeBits == 8 ? eight_bytes(&bits)
                                          : fields<F::kCodeBits % 8>(static_cast<uint32_t>(bits)));
      }
    }
    const auto inside = lanes + half < static_cast<uint32_t>(rule.halves);
    out.scale[i] = select(inside, choose(size, lanes >> rule.block_shift), Eight{});
    out.offset[i] = select(inside, choose(-zero * size, lanes >> rule.block_shift), Eight{});
  }
  return out;
}

}  // namespace
}  // namespace spillway::cpu
