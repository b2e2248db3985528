// A window that slides over up to three axes, and pooling by it.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

struct Window {
  static constexpr int kMaxRank = 3, kMaxExtent = 1 << 29;

  struct Axis {
    int input = 1, output = 1, kernel = 1, stride = 1, dilation = 1;
    int before = 0, after = 0;  // padding

    SPILLWAY_SHARED int64_t span() const { return int64_t{kernel - 1} * dilation + 1; }
  };

  Axis axes[kMaxRank];  // outermost first; with fewer, the first ones keep their defaults
};

struct Pooling {
  enum class Kind { maximum, mean, mean_with_padding, norm };

  const void* input;  // [planes, ...]
  void* output;
  DType type;  // a float type, or for the maximum int8 or uint8
  Kind kind;
  float power;  // of the norm
  int64_t planes;
  int64_t* indices;  // of the maxima in the whole input, or null
  bool indices_by_column;
};

void pool(const Pooling& problem, const Window& window, Stream stream);  // a plane has under 2^31 elements
void pool_whole_planes(const Pooling& problem, int64_t size, Stream stream);  // floats, without indices

}  // namespace spillway::cuda
