// How the vector kernels read one chunk of a quantized format. A decoder gives
//   kSpan              how many neighbouring weights share a scale: 16 or 32
//   codes(chunk, v)    the chunk's v-th vector of codes, one byte a weight: in paired order if kSpan is 32
//   scales(chunk)      weight i is scale[i / kSpan] * code + offset[i / kSpan]; planar formats have none
// It reads nothing past the chunk. A format without a decoder of its own gets the slow one below.
#pragma once

namespace spillway::cpu {
namespace {

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kVectorGroups = ceil_div(kVectorBytes, kGroup), kChunkVectors = kChunk / kVectorBytes;

// In plain order, the group in which vector v starts, and where: only a vector of 16 starts inside one.
constexpr int group_of(int v) { return v * kVectorBytes / kGroup; }
constexpr int start_in_group(int v) { return v * kVectorBytes % kGroup; }

template <class F>
constexpr int kChunkBytes = kChunk / F::kElements * F::kBytes;

template <int kSpan>
struct Scales {
  static constexpr int kCount = kChunk / kSpan / 8;
  Eight scale[kCount], offset[kCount];
};

template <int kSpan>
SPILLWAY_INLINE const float* span_sums(const Int16Chunk& x) {
  return kSpan == kGroup ? x.group_sum : x.half_sum;
}

// For weights that are scale * (code - zero).
SPILLWAY_INLINE Scales<32> centred(Eight scale, float zero) { return {{scale}, {scale * -zero}}; }
SPILLWAY_INLINE Scales<16> centred(Eight low, Eight high, float zero) {
  return {{low, high}, {low * -zero, high * -zero}};
}

// For each lane of vector v, the number of the span that its four weights lie in. Loops over v are unrolled,
// which makes this a constant.
template <int kSpan>
SPILLWAY_INLINE Words span_of_lanes(int v) {
  static constexpr uint32_t kRun[] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
  const auto run = load<Words>(kRun);
  return kSpan == kGroup ? run * 2 + first_paired_group(v) : run + v * kVectorHalves;
}

// Where weights [16 * half, 16 * half + 16) of a span are among the chunk's codes.
template <int kSpan>
SPILLWAY_INLINE int place_of(int span, int half) {
  return kSpan == kGroup ? paired_place(span, half) : span * 16;
}

// Lane i is `rule(i)`, which should be a constant.
template <class Rule>
SPILLWAY_INLINE Words by_lane(Rule rule) {
  Words words = {};
  SPILLWAY_UNROLL
  for (int i = 0; i < kLanes; ++i) words[i] = rule(i);
  return words;
}

// The eight lowest fields of a word.
template <int kBits>
SPILLWAY_INLINE EightWords fields(uint32_t word) {
  return (EightWords{} + word) >> EightWords{0, 1, 2, 3, 4, 5, 6, 7} * kBits & ((1 << kBits) - 1);
}

// Each byte, which is below 16, is replaced by its entry.
SPILLWAY_INLINE Words look_up(const NibbleTable& table, Words nibbles) {
  return shuffle_runs(by_lane([&](int i) { return table.words[i % 4]; }), nibbles);
}

// The codes of 16 bytes of split nibbles, for each group of vector v. Those of group 0 are at `first`.
SPILLWAY_INLINE Words paired_nibbles(const uint8_t* first, int group_bytes, int v) {
  return bits_of(load_runs_of_16(first + first_paired_group(v) * group_bytes, 2 * group_bytes), v % 2 * 4, 4);
}

// The bytes that hold vector v of the chunk's `bit_pairs`, and the lower bit of each lane's pairs.
SPILLWAY_INLINE Words bit_pair_bytes(const uint8_t* from, int v) {
  return load_runs_of_32(from + group_of(v) / 4 * 32 + start_in_group(v), 0);
}
SPILLWAY_INLINE Words bit_pair_place(int v) { return span_of_lanes<16>(v) / 2 % 4 * 2; }

SPILLWAY_INLINE Words ordered_bit_pairs(const uint8_t* from, int v) {
  return bits_of(bit_pair_bytes(from, v), bit_pair_place(v), 2);
}

// Each lane's four lowest fields, a byte each. Its upper half must be zero.
template <int kBits>
SPILLWAY_INLINE Words spread_lanes(Words bits) {
  bits = (bits | bits << (16 - 2 * kBits)) & ((1 << 2 * kBits) - 1) * 0x00010001;
  return (bits | bits << (8 - kBits)) & ((1 << kBits) - 1) * 0x01010101;
}

// A vector of the stream of bit pairs at `from`.
SPILLWAY_INLINE Words streamed_bit_pairs(const uint8_t* from) {
  if (!kShiftsBytes) return spread_lanes<2>(Words(widen_u8(from)));
  const Words bytes =
      shuffle_runs(Words{load<uint32_t>(from)}, by_lane([](int i) { return i * 0x01010101; }));
  return Words(UnsignedBytes(bytes) >> UnsignedBytes(Words{} + 0x06040200) & 3);
}

template <class F>
struct Decoder {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    CodeGroup groups[kVectorGroups];
    for (int i = 0; i < kVectorGroups; ++i) groups[i] = F::unpack(chunk, group_of(v) + i);
    return load_runs_of_32(reinterpret_cast<const uint8_t*>(groups) + start_in_group(v), sizeof(CodeGroup));
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    Scales<kSpan> out;
    SPILLWAY_UNROLL
    for (int half = 0; half < 16; ++half) {
      const CodeGroup group = F::unpack(chunk, half / 2);
      out.scale[half / 8][half % 8] = group.scale[half % 2];
      out.offset[half / 8][half % 8] = group.offset[half % 2];
    }
    return out;
  }
};

}  // namespace
}  // namespace spillway::cpu
