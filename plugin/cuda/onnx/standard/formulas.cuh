// A function object for each formula, and the functions that formulas call.
#pragma once

#include "cuda/onnx/standard/formulas.h"
#include "cuda/onnx/standard/numbers.cuh"
#include "cuda/runtime/activation.cuh"

namespace spillway::cuda::formulas {

// These are long, and would otherwise be compiled once for each element of a vector.
template <class T>
__device__ __noinline__ T sine(T a) {
  return sin(a);
}

template <class T>
__device__ __noinline__ T cosine(T a) {
  return cos(a);
}

template <class T>
__device__ __noinline__ T any_power(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b < 0) return a == 1 || a == T(-1) ? (b % 2 ? a : 1) : 0;
    std::make_unsigned_t<T> result = 1, square = a;
    for (; b != 0; b /= 2, square *= square) result *= b % 2 ? square : 1;
    return result;
  } else {
    return pow(a, b);
  }
}

template <class T>
__device__ __noinline__ T real_remainder(T a, T b) {
  return fmod(a, b);
}

template <class T>
__device__ T power(T a, T b) {
  if (b == 2) return a * a;
  if (b == 3) return a * a * a;
  if constexpr (std::is_same_v<T, float>) {
    if (b == -.5f && a > 0) return rsqrtf(a);
  }
  return any_power(a, b);
}

template <class T>
__device__ bool reports_zero(T a, T divisor, Fault* fault) {
  if (!std::is_integral_v<T> || divisor != 0) return false;
  report(fault, Fault::division_by_zero, a);
  return true;
}

template <class T>
__device__ T divide(T a, T b, Fault* fault) {
  return reports_zero(a, b, fault) ? 0 : a / b;
}

// The result has the sign of `a` if the quotient is truncated, and otherwise that of `b`.
template <class T>
__device__ T modulo(T a, T b, bool truncated, Fault* fault) {
  T rest;
  if constexpr (std::is_integral_v<T>) {
    rest = reports_zero(a, b, fault) ? 0 : a % b;
  } else {
    rest = real_remainder(a, b);
    if (rest == 0 && !truncated) return copysign(rest, b);
  }
  return !truncated && rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
__device__ T shift(T a, T places, bool left) {
  using Unsigned = std::make_unsigned_t<T>;
  if (static_cast<Unsigned>(places) >= 8 * sizeof(T)) return !left && a < 0 ? ~T{0} : 0;
  return left ? static_cast<T>(static_cast<Unsigned>(a) << places) : a >> places;
}

template <class T>
__device__ T clip(T a, T least, T most) {
  return smaller(larger(a, least), most);
}

__device__ inline float quotient(float a, float b, DType precision) {
  if (precision == DType::f16) return __half(float(__half(a)) / b);
  if (precision == DType::bf16) return __nv_bfloat16(float(__nv_bfloat16(a)) / b);
  return a / b;
}

#define SPILLWAY_FUNCTOR(name, opset, inputs, types, formula, ...) \
  struct name : Constants {                                        \
    template <class T>                                             \
    __device__ T operator()(T a, T b, T c = 0) const {             \
      return static_cast<T>(formula);                              \
    }                                                              \
  };
SPILLWAY_FORMULAS(SPILLWAY_FUNCTOR)
#undef SPILLWAY_FUNCTOR

}  // namespace spillway::cuda::formulas
