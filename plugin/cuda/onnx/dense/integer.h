// What a product of bytes with zero points needs around the signed product that Tensor Cores compute.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/walk.h"

namespace spillway::cuda {

inline constexpr int kBytePadding = 16;

// A line is a row of the left operand or a column of the right one.
struct ByteMatrices {
  const uint8_t* data;  // [count, lines, depth], or [count, depth, lines] if transposed
  bool transposed, is_unsigned;
  int64_t count, lines, depth;
  const uint8_t* zero_points;  // or null
  Offsets zero_strides;        // between matrices, and between lines

  // Signed, so less 128 if `is_unsigned`. Both sides are padded with zeros to a positive multiple of
  // kBytePadding.
  int8_t* packed;  // [count, lines, depth]
  int32_t* sums;   // [count, lines], of the packed lines

  SPILLWAY_SHARED int64_t padded_lines() const { return round_up(lines, kBytePadding); }
  SPILLWAY_SHARED int64_t padded_depth() const {
    return depth ? round_up(depth, kBytePadding) : kBytePadding;
  }
};

void pack_bytes(const ByteMatrices& matrices, Stream stream);

// From the `products` of the packed matrices, [batch.count, a.lines, b.padded_lines()]. The walk counts
// matrices.
void subtract_zero_points(const int32_t* products, const ByteMatrices& a, const ByteMatrices& b,
                          const Walk& batch, int32_t* output, Stream stream);

}  // namespace spillway::cuda
