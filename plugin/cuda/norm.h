// Root-mean-square normalization of rows.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime.h"

namespace spillway::cuda {

// sum = input + skip + bias; output = sum / sqrt(mean(sum^2) + epsilon) * scale, all in float.
struct RmsNorm {
  const void* input;  // [rows, width]
  const void* skip;   // [skip_rows, width], repeated down the rows; or null
  const void* bias;   // [width] or null
  const void* scale;  // [width]
  void* output;       // [rows, width]
  void* sum;          // [rows, width] or null
  DType type;
  int rows, skip_rows, width;
  float epsilon;
};

void normalize(const RmsNorm& problem, Stream stream);

}  // namespace spillway::cuda
