// The elementwise operators that have a kernel for each type. standard/map.h has the others.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/walk.h"
#include "formats/activation.h"

namespace spillway::cuda {

enum class Formula;  // in standard/formulas.h

struct Elementwise {
  const void* a;
  const void* b;  // `a` again where there is one input
  void* output;   // dense
  DType type;     // of the inputs
  Walk walk;
};

// Whether evaluate() has a kernel for the formula, and is the quickest way to this problem.
bool is_direct(Formula formula, const Elementwise& problem);
void evaluate(Formula formula, const Elementwise& problem, Fault* fault, Stream stream);

// Among the float types, int32 and int64.
void cast(const Elementwise& problem, DType to, Stream stream);

// Of a, or of a + b.
struct Gelu {
  bool approximate;  // the form with tanh
  bool biased;
};

void gelu(const Gelu& form, const Elementwise& problem, Stream stream);

// `silu` is of that kind. It takes a as the gate and b as up, or a alone.
enum class SwishForm {
  alone,
  gated,
  gated_after_rounding,  // of the activated gate, to the tensors' type
};

void swish(const Activation& silu, SwishForm form, const Elementwise& problem, Stream stream);

}  // namespace spillway::cuda
