// The elementwise operators, one a line.
//
// X(name, first opset, inputs, types, formula, attributes). A formula is of the inputs a, b and c, and of up
// to two attributes, which it knows as alpha and beta. formulas.cuh has the functions that it calls. Half
// types compute in float, and short integers in int32.
#pragma once

#include "cuda/onnx/standard/types.h"

// clang-format off

// Models spend their time in these, so each has kernels of its own for kDirectTypes. They have no attributes.
#define SPILLWAY_DIRECT_FORMULAS(X)                                                                       \
  X(Add, 7, 2, kNumbers, a + b)                                                                           \
  X(Sub, 7, 2, kNumbers, a - b)                                                                           \
  X(Mul, 7, 2, kNumbers, a * b)                                                                           \
  X(Div, 7, 2, kNumbers, divide(a, b, fault))                                                             \
  X(Pow, 7, 2, kNumbers, power(a, b))                                                                     \
  X(Neg, 6, 1, kNumbers, -a)                                                                              \
  X(Relu, 6, 1, kNumbers, a < 0 ? 0 : a)                                                                  \
  X(Exp, 6, 1, kReals, exp(a))                                                                            \
  X(Sqrt, 6, 1, kReals, sqrt(a))                                                                          \
  X(Erf, 9, 1, kFloats, erf(a))                                                                           \
  X(Tanh, 6, 1, kFloats, tanh(a))                                                                         \
  X(Sigmoid, 6, 1, kFloats, precise_sigmoid(a))                                                           \
  X(Softplus, 1, 1, kFloats, fmaxf(a, 0) + log1p(exp(-fabs(a))))

// Max, Min and Sum apply theirs to any number of inputs in turn.
#define SPILLWAY_GENERAL_FORMULAS(X)                                                                      \
  X(Abs, 6, 1, kNumbers, magnitude(a))                                                                    \
  X(Sign, 9, 1, kNumbers, a > 0 ? T(1) : a < 0 ? T(-1) : a)                                                     \
  X(Ceil, 6, 1, kReals, ceil(a))                                                                          \
  X(Floor, 6, 1, kReals, floor(a))                                                                        \
  X(Round, 11, 1, kReals, rint(a))                                                                        \
  X(Reciprocal, 6, 1, kReals, 1 / a)                                                                      \
  X(Log, 6, 1, kReals, log(a))                                                                            \
  X(Sin, 7, 1, kFloats, sine(a))                                                                          \
  X(Cos, 7, 1, kFloats, cosine(a))                                                                        \
  X(Elu, 6, 1, kFloats, a < 0 ? alpha * expm1(a) : a, {"alpha", 1.f})                                     \
  X(Selu, 6, 1, kFloats, beta * (a < 0 ? alpha * expm1(a) : a), {"alpha", 1.6732632f}, {"gamma", 1.050701f}) \
  X(LeakyRelu, 6, 1, kReals, a < 0 ? alpha * a : a, {"alpha", .01f})                                      \
  X(PRelu, 7, 2, kNumbers, a < 0 ? a * b : a)                                                             \
  X(ThresholdedRelu, 10, 1, kReals, a > alpha ? a : 0, {"alpha", 1.f})                                    \
  X(HardSigmoid, 6, 1, kFloats, clip(alpha * a + beta, 0.f, 1.f), {"alpha", .2f}, {"beta", .5f})          \
  X(HardSwish, 14, 1, kFloats, a * clip((a + 3) * (1.f / 6), 0.f, 1.f))                                   \
  X(Softsign, 1, 1, kReals, a / (1 + fabs(a)))                                                            \
  X(Shrink, 9, 1, kReals, a < -alpha ? a + beta : a > alpha ? a - beta : 0, {"lambd", .5f}, {"bias", 0.f}) \
  X(Sum, 8, 2, kReals, a + b)                                                                             \
  X(Max, 8, 2, kNumbers, larger(a, b))                                                                    \
  X(Min, 8, 2, kNumbers, smaller(a, b))                                                                   \
  X(Mod, 10, 2, kNumbers, modulo(a, b, alpha != 0, fault), {"fmod", 0})                                   \
  X(Equal, 7, 2, kAnyType, a == b)                                                                        \
  X(Greater, 7, 2, kNumbers, a > b)                                                                       \
  X(GreaterOrEqual, 12, 2, kNumbers, a >= b)                                                              \
  X(Less, 7, 2, kNumbers, a < b)                                                                          \
  X(LessOrEqual, 12, 2, kNumbers, a <= b)                                                                 \
  X(IsNaN, 9, 1, kReals, isnan(a))                                                                        \
  X(IsInf, 10, 1, kReals, isinf(a) && (a > 0 ? alpha : beta), {"detect_positive", 1}, {"detect_negative", 1}) \
  X(Not, 1, 1, kBool, !a)                                                                                 \
  X(And, 7, 2, kBool, a && b)                                                                             \
  X(Or, 7, 2, kBool, a || b)                                                                              \
  X(Xor, 7, 2, kBool, !a != !b)                                                                           \
  X(Where, 9, 3, kAnyType, a != 0 ? b : c)                                                                \
  X(BitwiseNot, 18, 1, kIntegers, ~a)                                                                     \
  X(BitwiseAnd, 18, 2, kIntegers, a & b)                                                                  \
  X(BitwiseOr, 18, 2, kIntegers, a | b)                                                                   \
  X(BitwiseXor, 18, 2, kIntegers, a ^ b)                                                                  \
  X(BitShift, 11, 2, kIntegers, shift(a, b, alpha != 0), {"direction", "RIGHT", "LEFT"})

// For operators that have a contract of their own.
#define SPILLWAY_INNER_FORMULAS(X)                                                                        \
  X(Cast, 0, 1, kAnyType, a)                                                                              \
  X(Clip, 0, 3, kNumbers, clip(a, b, c))                                                                  \
  X(ClipToAttributes, 0, 1, kReals, clip<T>(a, alpha, beta))                                              \
  X(Quantize, 0, 3, kFloats, clip(rint(quotient(a, b, precision)) + c, alpha, beta))                      \
  X(Dequantize, 0, 3, kFloats, (a - c) * b)

// clang-format on

#define SPILLWAY_FORMULAS(X) \
  SPILLWAY_DIRECT_FORMULAS(X) SPILLWAY_GENERAL_FORMULAS(X) SPILLWAY_INNER_FORMULAS(X)

namespace spillway::cuda {

enum class Formula {
#define SPILLWAY_NAME(name, ...) name,
  SPILLWAY_FORMULAS(SPILLWAY_NAME)
#undef SPILLWAY_NAME
};

#define SPILLWAY_ONE(...) +1
inline constexpr Formula kFirstGeneralFormula{SPILLWAY_DIRECT_FORMULAS(SPILLWAY_ONE)};
#undef SPILLWAY_ONE

inline constexpr TypeSet kDirectTypes = kFloats | set_of(DType::i32, DType::i64);

// What a formula sees besides its inputs.
struct Constants {
  float alpha, beta;
  DType precision;  // of Quantize's division
  Fault* fault;
};

}  // namespace spillway::cuda
