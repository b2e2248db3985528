// One row of weights, a chunk at a time, whatever its format.
#pragma once

#include "cpu/vector/block_decoders.h"
#include "cpu/vector/iq_decoders.h"
#include "cpu/vector/planar_decoders.h"

namespace spillway::cpu {
namespace {

template <class F>
class RowReader {
 public:
  SPILLWAY_INLINE RowReader(const Matrix& weights, int row)
      : weights_(weights), row_(row), start_(weights.row<F>(row)) {}

  // The bytes of the chunk that starts at `column`, until the next call. Decoders read whole chunks in one
  // piece, so any other is copied and padded with zeros.
  SPILLWAY_INLINE const uint8_t* chunk(unsigned column) {
    const uint8_t* from = start_ + int64_t{column / kChunk} * (kChunkBytes<F> * kBundle<F>);
    constexpr int kStep = std::max(F::kElements, kGroup), kStepBytes = kStep / F::kElements * F::kBytes;
    const auto copy = [&](int steps) SPILLWAY_LAMBDA {
      for (int i = 0; i < steps; ++i)
        memcpy(copy_ + i * kStepBytes, from + i * kStepBytes * kBundle<F>, kStepBytes);
      return copy_;
    };
    const int left = weights_.columns - static_cast<int>(column);
    if (F::kElements == kChunk || left >= kChunk) [[likely]] {
      return kBundle<F> == 1 ? from : copy(kChunk / kStep);
    }
    memset(copy_, 0, sizeof copy_);
    return copy(left / kStep);
  }

  SPILLWAY_INLINE auto scales([[maybe_unused]] const uint8_t* chunk, [[maybe_unused]] int column) const {
    if constexpr (kIsPlanar<F>) {
      return planar_scales<F>(weights_, row_, column);
    } else {
      return Decoder<F>::scales(chunk);
    }
  }

 private:
  const Matrix& weights_;
  const int row_;
  const uint8_t* const start_;
  alignas(64) uint8_t copy_[kChunkBytes<F>];
};

}  // namespace
}  // namespace spillway::cpu
