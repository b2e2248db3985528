// Broadcasting, transposing and slicing, as strides.
#pragma once

#include <bit>

#include "base/common.h"
#include "base/error.h"

namespace spillway::cuda {

// Divides a number that is not negative by a multiplication and a shift.
struct Divisor {
  int64_t value = 1;
  uint64_t magic = uint64_t{1} << 63;  // 2^(63 + shift) / value, rounded up
  int shift = 0;

  Divisor() = default;
  Divisor(int64_t divisor) : value(divisor) {
    if (value <= 1) return;
    shift = std::bit_width(static_cast<uint64_t>(value - 1));
    magic = ceil_div(__uint128_t{1} << (63 + shift), value);
  }

  SPILLWAY_SHARED int64_t quotient(int64_t number) const {
    return static_cast<uint64_t>(__uint128_t{static_cast<uint64_t>(number) << 1} * magic >> 64) >> shift;
  }
  SPILLWAY_SHARED int64_t remainder(int64_t number) const { return number - quotient(number) * value; }
};

struct Offsets {
  int64_t a, b;
};

// Maps the positions of a row-major index space to offsets in two operands, counted in elements.
struct Walk {
  static constexpr int kMaxRank = 8;

  struct Axis {
    int64_t extent;
    Offsets stride;
    Divisor by_extent;
  };

  int rank = 1;
  int64_t count = 1;
  Axis axes[kMaxRank] = {{1, {0, 0}}};  // innermost first

  // Adds an axis outside the others, merged with its neighbour where both operands allow.
  void wrap(int64_t extent, Offsets stride) {
    Axis& last = axes[rank - 1];
    count = checked_product(count, extent, "a tensor's size");
    if (extent == 1 || count == 0) return;
    if (last.extent == 1) {
      last = {extent, stride};
    } else if (stride.a == last.stride.a * last.extent && stride.b == last.stride.b * last.extent) {
      last.extent *= extent;
    } else {
      require(rank < kMaxRank, "more than ", kMaxRank, " axes remain after merging the contiguous ones");
      axes[rank++] = {extent, stride};
    }
    axes[rank - 1].by_extent = axes[rank - 1].extent;
  }

  SPILLWAY_SHARED Offsets locate(int64_t position) const {
    Offsets at{0, 0};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < rank; ++i) {
      const int64_t outer = i + 1 < rank ? axes[i].by_extent.quotient(position) : 0;
      const int64_t index = position - outer * axes[i].extent;
      at = {at.a + index * axes[i].stride.a, at.b + index * axes[i].stride.b};
      position = outer;
    }
    return at;
  }
};

}  // namespace spillway::cuda
