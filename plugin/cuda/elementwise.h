// Operators whose every output element depends on one element of each input.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime.h"
#include "cuda/walk.h"

// X(ONNX name, first opset, inputs, takes int32 and int64, formula of a and b). Half types compute in float.
#define SPILLWAY_FORMULAS(X)                  \
  X(Add, 7, 2, true, a + b)                   \
  X(Sub, 7, 2, true, a - b)                   \
  X(Mul, 7, 2, true, a* b)                    \
  X(Div, 7, 2, true, divide(a, b, fault))     \
  X(Neg, 6, 1, true, -a)                      \
  X(Relu, 6, 1, true, a < 0 ? 0 : a)          \
  X(Exp, 6, 1, false, expf(a))                \
  X(Sqrt, 6, 1, false, sqrtf(a))              \
  X(Tanh, 6, 1, false, tanhf(a))              \
  X(Sigmoid, 6, 1, false, precise_sigmoid(a)) \
  X(Softplus, 1, 1, false, fmaxf(a, 0) + log1pf(expf(-fabsf(a))))

namespace spillway::cuda {

enum class Formula {
#define SPILLWAY_NAME(name, ...) name,
  SPILLWAY_FORMULAS(SPILLWAY_NAME)
#undef SPILLWAY_NAME
};

struct Elementwise {
  const void* a;
  const void* b;  // `a` again where there is one input
  void* output;   // dense
  DType type;     // of the inputs
  Walk walk;
};

void evaluate(Formula formula, const Elementwise& problem, Fault* fault, Stream stream);

// Among the float types, int32 and int64.
void cast(const Elementwise& problem, DType to, Stream stream);

// Of a, or of a + b.
struct Gelu {
  bool approximate;  // the form with tanh
  bool biased;
};

void gelu(const Gelu& form, const Elementwise& problem, Stream stream);

// g * sigmoid(alpha * g) * (clamp(b, -limit, limit) + beta), where g = min(a, limit).
struct Swish {
  float alpha, beta, limit;
  bool gated;  // without it, the last factor is left out
  bool round;  // the product of the first two factors, to the tensors' type
};

void swish(const Swish& constants, const Elementwise& problem, Stream stream);

}  // namespace spillway::cuda
