// The attributes that place the window of a convolution or a pool.
#pragma once

#include <span>

#include "cuda/onnx/dense/pool.h"
#include "ops/onnx/dense/attributes.h"

namespace spillway::ops {

struct PlacedWindow : cuda::Window {
  int rank;

  std::span<Axis> used() { return {axes + kMaxRank - rank, axes + kMaxRank}; }
  Shape output_shape(int64_t batch, int64_t channels);
};

class WindowAttributes {
 public:
  explicit WindowAttributes(const Node& node);

  // Both shapes start with two axes that are not spatial. A pool has no weights.
  PlacedWindow slide(const Shape& input, const Shape& weights = {}) const;
  // For a transposed convolution, whose padding is cut from the output. `after` is negative where that grows.
  PlacedWindow spread(const Shape& input, const Shape& weights) const;

 private:
  enum class Padding { given, none, more_after, more_before };

  PlacedWindow start(const Shape& input, const Shape& weights) const;
  void split(int64_t total, cuda::Window::Axis& axis) const;

  Padding padding_;
  bool round_up_;
  std::vector<int64_t> kernel_, strides_, dilations_, pads_, output_padding_, output_shape_;
};

}  // namespace spillway::ops
