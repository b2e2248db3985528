// What the kernels share that multiply bytes with Arm's dot products. An activation's code is
// 256 * high + low, so a span's sum is that of the signed high bytes, shifted, plus that of the unsigned low
// ones. The integers are exactly those of multiply_int16.h.
#pragma once

#include "cpu/vector/row_reader.h"
#include "cpu/vector/traversal.h"

namespace spillway::cpu {
namespace {

template <class F, class... Formats>
constexpr bool kIsAmong = (std::is_same_v<F, Formats> || ...);

// Each span costs a conversion and a scaling, so formats whose halves have equal scales take whole groups.
template <class F>
constexpr int kWidestSpan = kIsAmong<F, blocks::Q1_0, blocks::Q2_0, blocks::TQ1_0, blocks::TQ2_0,
                                     blocks::IQ1_S, blocks::IQ2_XXS, blocks::IQ3_XXS, blocks::IQ3_S>
                                ? kGroup
                                : Decoder<F>::kSpan;

// Calls `body(F{}, span)`, where `span` is an integral constant.
template <class Body>
void visit_spans(const Matrix& weights, Body body) {
  visit(weights.format, [&]<class F>(F) {
    if constexpr (F::kCodeBits > 0) {
      if constexpr (kIsPlanar<F>) {
        if (weights.scaling.block_shift > 0 && weights.scaling.halves % 2 == 0)
          return body(F{}, std::integral_constant<int, kGroup>{});
      }
      body(F{}, std::integral_constant<int, kWidestSpan<F>>{});
    }
  });
}

template <int kSpan, int kGiven>
SPILLWAY_INLINE Scales<kSpan> by_span(const Scales<kGiven>& given) {
  if constexpr (kSpan == kGiven) {
    return given;
  } else {
    const auto evens = [](const Eight(&all)[2]) SPILLWAY_LAMBDA {
      return Eight(vuzp1q_f32(all[0].low, all[0].high), vuzp1q_f32(all[1].low, all[1].high));
    };
    return {{evens(given.scale)}, {evens(given.offset)}};
  }
}

// The words of a row are its codes, four to a word, and then its Scales with kCopies of each number.
template <int kSpan, int kCopies>
struct ByteTiles {
  static constexpr int kScalesAt = kChunk / 4, kOffsetsAt = kScalesAt + kCopies * kChunk / kSpan;
  static constexpr int kWords = kOffsetsAt + kCopies * kChunk / kSpan;

  DecodeChunk decode;
  const Int16Chunk* const* tokens;

  template <class F>
  static void decode_bytes(const Matrix& weights, int row, int column, float* words) {
    RowReader<F> reader(weights, row);
    const uint8_t* chunk = reader.chunk(column);
    SPILLWAY_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) store(words + v * kLanes, Decoder<F>::codes(chunk, v));
    const auto scales = by_span<kSpan>(reader.scales(chunk, column));
    SPILLWAY_UNROLL
    for (int i = 0; i < kCopies * scales.kCount; ++i) {
      const Eight scale = scales.scale[i / kCopies], offset = scales.offset[i / kCopies];
      store(words + kScalesAt + 8 * i, kCopies == 1 ? scale : doubled(scale, i % 2));
      store(words + kOffsetsAt + 8 * i, kCopies == 1 ? offset : doubled(offset, i % 2));
    }
  }
};

}  // namespace
}  // namespace spillway::cpu
