// The decoders of formats/simple_blocks.h and k_blocks.h.
#pragma once

#include "cpu/vector/decoder.h"

namespace spillway::cpu {
namespace {

template <class F>
  requires std::is_base_of_v<blocks::NibbleBlocks<F::kCodeBits, F::kBytes % 4 == 0>, F>
struct Decoder<F> {
  static constexpr int kSpan = 32;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    const Words low = paired_nibbles(chunk + F::kBytes - 16, F::kBytes, v);
    if constexpr (F::kCodeBits == 4) return low;
    const Words words =
        load_runs_of_16(chunk + first_paired_group(v) * F::kBytes + F::kBytes - 20, 2 * F::kBytes);
    const Words bytes =
        shuffle_runs(words, by_lane([&](int i) { return (v % 2 * 2 + i % 4 / 2) * 0x01010101; }));
    const auto bit = Bytes(by_lane([](int i) { return 0x08040201u << (i % 2 * 4); }));
    return low | (Words((Bytes(bytes) & bit) == bit) & 0x10101010);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const Eight d = eight_f16(chunk, F::kBytes);
    if constexpr (F::kBytes % 4 == 0) return {{d}, {eight_f16(chunk + 2, F::kBytes)}};
    return centred(d, 1 << (F::kCodeBits - 1));
  }
};

template <>
struct Decoder<blocks::Q8_0> {
  static constexpr int kSpan = 32;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    return load_halves(chunk + first_paired_group(v) * 34 + 2, 2 * 34, v % 2) ^ 0x80808080;
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    return centred(eight_f16(chunk, 34), 128);
  }
};

template <>
struct Decoder<blocks::Q2_0> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    const int first = v * kVectorBytes;
    return streamed_bit_pairs(chunk + first / 64 * 18 + 2 + first % 64 / 4);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const Eight d = eight_f16(chunk, 9);  // every other one is a block's
    return centred(choose(d, EightWords{0, 0, 0, 0, 2, 2, 2, 2}),
                   choose(d, EightWords{4, 4, 4, 4, 6, 6, 6, 6}), 1);
  }
};

template <>
struct Decoder<blocks::Q1_0> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    const int first = v * kVectorBytes;
    const Words block = load_runs_of_16(chunk + first / 128 * 18 + 2, 0);
    // A lane's four weights are half a byte.
    const Words bytes =
        shuffle_runs(block, by_lane([&](int i) { return (first % 128 / 8 + i / 2) * 0x01010101; }));
    const auto bit = Bytes(by_lane([](int i) { return 0x08040201u << (i % 2 * 4); }));
    return Words((Bytes(bytes) & bit) == bit) & 0x02020202;
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    return centred(eight_f16(chunk), eight_f16(chunk + 18), 1);
  }
};

// Blocks of 256 that end with their only scale.
template <class F>
struct Ternary {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const Eight d = eight_f16(chunk + F::kBytes - 2);
    return centred(d, d, 1);
  }
};

template <>
struct Decoder<blocks::TQ2_0> : Ternary<blocks::TQ2_0> {
  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) { return ordered_bit_pairs(chunk, v); }
};

template <>
struct Decoder<blocks::TQ1_0> : Ternary<blocks::TQ1_0> {
  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    using F = blocks::TQ1_0;
    // A run comes from the 16 bytes at 0, 16 or 32, or the last of those at 36.
    const auto start = [&](int run) { return std::min(F::byte_of(v * kLanes + 4 * run), 36); };
    const Words runs = from_runs([&](int run) SPILLWAY_LAMBDA { return load<Quad>(chunk + start(run)); });
    const auto bytes =
        Shorts(shuffle_runs(runs, by_lane([&](int i) {
                              return 0x03020100 + 0x01010101 * (F::byte_of(v * kLanes + i) - start(i / 4));
                            })));
    const auto power = Shorts(by_lane([&](int i) { return F::power_of(v * kLanes + i) * 0x00010001; }));
    return Words((bytes * power & 0xff) * 3 >> 8 | (((bytes >> 8) * power & 0xff) * 3 & 0x300));
  }
};

template <>
struct Decoder<blocks::MXFP4> {
  static constexpr int kSpan = 32;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    return look_up(e2m1_table(), paired_nibbles(chunk + 1, 17, v));
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    uint64_t bytes = 0;
    SPILLWAY_UNROLL
    for (int i = 0; i < 8; ++i) bytes |= uint64_t{chunk[17 * i]} << 8 * i;
    return centred(eight_e8m0(eight_bytes(&bytes)) / 2, kE2M1Zero);
  }
};

template <>
struct Decoder<blocks::NVFP4> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    const int first = v * kVectorBytes;
    const uint8_t* from = chunk + first / 64 * 36 + 4 + first % 64 / 2;
    const Words runs = from_pieces([&](int i) SPILLWAY_LAMBDA { return load<uint64_t>(from + i / 2 * 8); });
    return look_up(e2m1_table(), runs >> by_lane([](int i) { return i / 2 % 2 * 4; }) & 0x0f0f0f0f);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    Eight halves[2];
    for (int i = 0; i < 2; ++i) {
      const uint64_t bytes = load<uint32_t>(chunk + 72 * i) | uint64_t{load<uint32_t>(chunk + 72 * i + 36)}
                                                                  << 32;
      const EightWords bits = eight_bytes(&bytes);
      halves[i] = select(bits == 0x7f, Eight{}, eight_e4m3(bits & 0x7f) / 2);
    }
    return centred(halves[0], halves[1], kE2M1Zero);
  }
};

template <>
struct Decoder<blocks::Q2_K> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) { return ordered_bit_pairs(chunk + 16, v); }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const Eight d = eight_f16(chunk + 80), dmin = -eight_f16(chunk + 82);
    const EightWords low = eight_bytes(chunk), high = eight_bytes(chunk + 8);
    return {{to_eight(low & 15) * d, to_eight(high & 15) * d},
            {to_eight(low >> 4) * dmin, to_eight(high >> 4) * dmin}};
  }
};

template <>
struct Decoder<blocks::Q3_K> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    return with_bits(ordered_bit_pairs(chunk + 32, v), 2, load_runs_of_32(chunk + start_in_group(v), 0),
                     span_of_lanes<kSpan>(v) / 2, 1);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const auto words = load<Quad>(chunk + 92);
    const Quad low = Quad{words[1], words[2], words[1], words[2]} >> Quad{0, 0, 4, 4};
    const Quad bytes = (low & 0x0f0f0f0f) | ((Quad{} + words[3]) >> Quad{0, 2, 4, 6} << 4 & 0x30303030);
    const Eight d = eight_f16(chunk + 108);
    return centred((eight_int8(bytes, 0) - 32) * d, (eight_int8(bytes, 1) - 32) * d, 4);
  }
};

// What Q4_K and Q5_K share.
struct KNibbles {
  static constexpr int kSpan = 32;

  SPILLWAY_INLINE static Words low_bits(const uint8_t* nibbles, int v) {
    const int group = first_paired_group(v);
    return bits_of(load_halves(nibbles + group / 2 * 32, 32, v % 2), group % 2 * 4, 4);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    // A byte for each of the eight scales, then for each minimum.
    const auto head = load<Quad>(chunk);
    const Quad low = Quad{head[1], head[3], head[2], head[3]} >> Quad{0, 0, 0, 4};
    const Quad high = Quad{head[1], head[1], head[2], head[2]} >> 2;
    const Quad bytes = (low & Quad{0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f}) |
                       (high & Quad{0, 0x30303030, 0, 0x30303030});
    return {{eight_int8(bytes, 0) * spread_f16(head, 0)}, {-(eight_int8(bytes, 1) * spread_f16(head, 1))}};
  }
};

template <>
struct Decoder<blocks::Q4_K> : KNibbles {
  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) { return low_bits(chunk + 16, v); }
};

template <>
struct Decoder<blocks::Q5_K> : KNibbles {
  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    const Words fifth = load_runs_of_16(chunk + 16 + v % 2 * 16, 0);
    return with_bits(low_bits(chunk + 48, v), 4, fifth, span_of_lanes<kSpan>(v), 1);
  }
};

template <>
struct Decoder<blocks::Q6_K> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    const int half = group_of(v) / 4, q = group_of(v) % 4;
    const Words nibbles = load_runs_of_32(chunk + half * 64 + q % 2 * 32 + start_in_group(v), 32);
    return with_bits(bits_of(nibbles, q / 2 * 4, 4), 4, bit_pair_bytes(chunk + 128, v), bit_pair_place(v), 2);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const auto bytes = load<Quad>(chunk + 192);
    const Eight d = eight_f16(chunk + 208);
    return centred(eight_int8(bytes, 0) * d, eight_int8(bytes, 1) * d, 32);
  }
};

}  // namespace
}  // namespace spillway::cpu
