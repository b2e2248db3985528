// Normalizing, scaling and shifting the channels of [batch, channels, inner] tensors of a float type.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"
#include "formats/activation.h"

namespace spillway::cuda {

struct Planes {
  const void* input;
  void* output;
  DType type;
  int64_t batch, channels, inner;

  SPILLWAY_SHARED int64_t elements() const { return batch * channels * inner; }
};

// activation((x - mean) / sqrt(variance + epsilon) * scale + bias + addend). What is null is left out.
// The output may be the input.
struct ChannelMap {
  struct Parameter {
    const void* data;  // [channels]
    DType type;
  };

  Planes planes;
  Parameter scale, bias, mean, variance;
  float epsilon;
  int64_t group;       // if not 0, `mean` and `variance` have an entry for every so many planes instead
  const void* addend;  // like the output
  Activation activation;
};

void map_channels(const ChannelMap& problem, Stream stream);

// The same with the mean and variance of each `problem.group` planes.
int64_t statistics_bytes(const ChannelMap& problem);
void normalize_groups(ChannelMap problem, void* workspace, Stream stream);

// x / (bias + alpha / size * the sum of squares over `size` neighbouring channels) ^ beta
struct LocalResponse {
  Planes planes;
  int size;
  float alpha, beta, bias;
};

void normalize_response(const LocalResponse& problem, Stream stream);

}  // namespace spillway::cuda
