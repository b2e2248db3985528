// Float32 working memory of whole operators.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/convert.h"
#include "cpu/split.h"

namespace spillway::cpu {

// Long inputs are run in waves, so that working memory does not grow with them.
inline int wave_rows(int64_t floats_per_row) {
  constexpr int64_t kWaveFloats = 16 << 20;
  return static_cast<int>(std::max<int64_t>(kWaveFloats / floats_per_row, 1));
}

// Only grows: fresh pages would cost a layer about as much as its arithmetic.
class FloatBuffer {
 public:
  float* take(int64_t count) {
    if (std::ssize(lines_) * 16 < count) lines_ = std::vector<Line>(ceil_div(count, 16));
    return reinterpret_cast<float*>(lines_.data());
  }

  // Rows [first, first + rows) of a tensor as float32: the tensor itself, or a copy held here.
  const float* view(const void* tensor, DType type, int64_t first, int rows, int width, Parallel& parallel) {
    if (type == DType::f32) return static_cast<const float*>(tensor) + first * width;
    float* copy = take(int64_t{rows} * width);
    for_each_row(parallel, rows, width, [&](int64_t row) {
      to_float(static_cast<const uint16_t*>(tensor) + (first + row) * width, type, width, copy + row * width);
    });
    return copy;
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

}  // namespace spillway::cpu
