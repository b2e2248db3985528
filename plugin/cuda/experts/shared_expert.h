// The steps before and after a shared expert's projections.
#pragma once

#include "cuda/onnx/elementwise.h"

namespace spillway::cuda {

// Splits each row into the router's logits, gate and up, and activates the last two.
struct RouterSplit {
  const void* input;  // [rows, experts + 2 x inner]
  void* logits;       // [rows, experts]
  void* activated;    // [rows, inner]
  DType type;         // float16 or bfloat16
  int rows, experts, inner;
  Activation silu;
};

void split_router(const RouterSplit& problem, Stream stream);

// output = x + y * g, where a row's g is its `gate`, or sigmoid(gate . weight).
// Each step is rounded to the tensors' type, as separate operators would.
struct GatedAdd {
  const void* x;       // [rows, width]
  const void* y;       // [rows, width]
  const void* gate;    // [rows, depth]; the depth is 1 unless `projected`
  const void* weight;  // [depth], where `projected`
  void* output;        // [rows, width]
  DType type;
  int rows, width, depth;
  bool projected;
};

void gated_add(const GatedAdd& problem, Stream stream);

}  // namespace spillway::cuda
