// Any formula, on operands of any types and strides.
#pragma once

#include "cuda/onnx/standard/formulas.h"
#include "cuda/runtime/walk.h"

namespace spillway::cuda {

struct Map {
  static constexpr int kMaxInputs = 3;

  struct Operand {
    const void* data;
    DType type;
    int bytes;  // of an element
    Walk walk;  // over the output, by the offsets `a`
  };

  Formula formula;
  Constants constants;
  void* output;  // dense
  DType output_type;
  int inputs;  // those that a formula has beyond these are 0
  Operand operands[kMaxInputs];
};

void map(const Map& problem, Stream stream);

}  // namespace spillway::cuda
