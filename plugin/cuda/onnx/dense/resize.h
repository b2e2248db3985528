// Resamples the two middle axes of [outer, height, width, inner].
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

struct Resize {
  enum class Filter { floor, ceil, round_down, round_up, linear, cubic };  // the first four take one element

  // Output position y lies at (y + shift) * numerator / denominator + offset in the input.
  struct Axis {
    int input = 1, output = 1;
    Filter filter = Filter::floor;
    float shift = 0, numerator = 1, denominator = 1, offset = 0;
    float narrowing = 1;  // under 1, the filter is stretched against aliasing
  };

  const void* input;
  void* output;
  DType type;  // a float type if a filter interpolates or `extrapolate` is set
  int64_t outer, inner;
  Axis height, width;
  float cubic_a;
  bool exclude_outside;  // else the edge is repeated
  bool extrapolate;      // positions outside the input give `fill`
  float fill;
};

int64_t workspace_bytes(const Resize& problem);
void resize(const Resize& problem, void* workspace, Stream stream);

}  // namespace spillway::cuda
