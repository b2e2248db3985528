// Convolutions by cuDNN, which is opened on first use.
#pragma once

#include "base/dtype.h"
#include "cuda/onnx/dense/library.h"

namespace spillway::cuda {

// Over two or three spatial axes, with channels first. No size is 0, and the groups follow from the shapes.
struct Convolution {
  using Sizes = std::vector<int64_t>;

  const void *input, *weights;
  void* output;
  DType type;
  bool transposed;
  Sizes input_shape, weight_shape, output_shape;
  Sizes pads, strides, dilations;  // each pad is on both sides
};

class Cudnn {
 public:
  struct Settings {
    bool tf32, deterministic;
    bool tune;             // among the library's first suggestions
    bool fallback_only;    // its heuristics are not asked
    bool small_workspace;  // of at most 32 MiB
  };

  static void open();  // throws Unsupported if the library is missing

  explicit Cudnn(Settings settings) : settings_(settings) {}

  void convolve(const Convolution& problem, const Scratch& scratch, Stream stream);

 private:
  std::vector<Plan> propose(const Convolution& problem);

  Settings settings_;
  std::shared_ptr<void> handle_;  // of the device that was current at the first convolution
  PlanCache plans_;
};

}  // namespace spillway::cuda
