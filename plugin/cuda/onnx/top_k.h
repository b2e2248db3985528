// The largest or smallest few elements of each row, in order.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

inline constexpr int kMaxTopCount = 256;

// Ties go to the lower index. NaN counts as the largest.
struct TopK {
  const void* input;  // [rows, width] of a floating-point type
  void* values;       // [rows, count]
  int64_t* indices;   // [rows, count]
  DType type;
  int rows, width, count;
  bool largest;
};

// Whether a warp can take a row. Otherwise a block does, which very many short rows would leave idle.
constexpr bool has_short_rows(int width, int count) { return width <= 256 && count <= 32; }

int64_t workspace_bytes(const TopK& problem);
void select(const TopK& problem, void* workspace, Stream stream);

}  // namespace spillway::cuda
