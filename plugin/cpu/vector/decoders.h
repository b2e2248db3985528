// How the vector kernels read one chunk of a quantized format. A decoder gives
//   kSpan              how many neighbouring weights share a scale: 16 or 32
//   codes(chunk, v)    the chunk's v-th vector of codes, one byte a weight: in paired order if kSpan is 32
//   scales(chunk)      weight i is scale[i / kSpan] * code + offset[i / kSpan]
// A format without a decoder of its own gets the first one below.
#pragma once

namespace spillway::cpu {
namespace {

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kVectorGroups = kVectorBytes / kGroup, kChunkVectors = kChunk / kVectorBytes;

template <class F>
constexpr int kChunkBytes = kChunk / F::kElements * F::kBytes;

template <int kSpan>
struct Scales {
  static constexpr int kCount = kChunk / kSpan / 8;
  Eight scale[kCount], offset[kCount];
};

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

template <class F>
struct Decoder {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    CodeGroup groups[kVectorGroups];
    for (int i = 0; i < kVectorGroups; ++i) groups[i] = F::unpack(chunk, v * kVectorGroups + i);
    return load_runs_of_32(reinterpret_cast<const uint8_t*>(groups), sizeof(CodeGroup));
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

// Blocks of 32 that start with a float16 d, and whose weights are d * (code - kZero).
template <class F, int kZero>
struct SmallBlocks {
  static constexpr int kSpan = 32;

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const Eight d = eight_f16(chunk, F::kBytes);
    return {{d}, {d * float{-kZero}}};
  }
};

template <>
struct Decoder<blocks::Q8_0> : SmallBlocks<blocks::Q8_0, 128> {
  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    return load_halves(chunk + first_paired_group(v) * 34 + 2, 2 * 34, v % 2) ^ 0x80808080;
  }
};

template <>
struct Decoder<blocks::Q4_0> : SmallBlocks<blocks::Q4_0, 8> {
  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    return load_runs_of_16(chunk + first_paired_group(v) * 18 + 2, 2 * 18) >> (v % 2 * 4) & 0x0f0f0f0f;
  }
};

// What Q4_K and Q5_K share.
struct KNibbles {
  static constexpr int kSpan = 32;

  SPILLWAY_INLINE static Words low_bits(const uint8_t* nibbles, int v) {
    const int group = first_paired_group(v);
    return load_halves(nibbles + group / 2 * 32, 32, v % 2) >> (group % 2 * 4) & 0x0f0f0f0f;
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
    const Words fifth = load_runs_of_16(chunk + 16 + v % 2 * 16, 0) >> span_of_lanes<kSpan>(v);
    return low_bits(chunk + 48, v) | (fifth << 4 & 0x10101010);
  }
};

template <>
struct Decoder<blocks::Q6_K> {
  static constexpr int kSpan = 16;

  SPILLWAY_INLINE static Words codes(const uint8_t* chunk, int v) {
    const int half = v * kVectorGroups / 4, q = v * kVectorGroups % 4;
    const Words nibbles = load_runs_of_32(chunk + half * 64 + q % 2 * 32, 32) >> (q / 2 * 4);
    const Words pairs = load_runs_of_32(chunk + 128 + half * 32, 0) >> (span_of_lanes<kSpan>(v) / 2 % 4 * 2);
    return (nibbles & 0x0f0f0f0f) | (pairs << 4 & 0x30303030);
  }

  SPILLWAY_INLINE static Scales<kSpan> scales(const uint8_t* chunk) {
    const auto bytes = load<Quad>(chunk + 192);
    const Eight d = spread_f16(load<Quad>(chunk + 194), 7);
    const Eight low = eight_int8(bytes, 0) * d, high = eight_int8(bytes, 1) * d;
    return {{low, high}, {low * -32, high * -32}};
  }
};

// Decoders read whole chunks, so the short last chunk of a row is read from a copy padded with zeros.
template <class F>
class ChunkReader {
 public:
  SPILLWAY_INLINE const uint8_t* operator()(const uint8_t* chunk, int columns_left) {
    if (F::kElements == kChunk || columns_left >= kChunk) [[likely]] {
      return chunk;
    }
    constexpr int kStep = std::max(F::kElements, kGroup), kStepBytes = kStep / F::kElements * F::kBytes;
    memset(padded_, 0, sizeof padded_);
    for (int i = 0; i < columns_left / kStep; ++i) {
      memcpy(padded_ + i * kStepBytes, chunk + i * kStepBytes, kStepBytes);
    }
    return padded_;
  }

 private:
  alignas(64) uint8_t padded_[kChunkBytes<F>];
};

}  // namespace
}  // namespace spillway::cpu
