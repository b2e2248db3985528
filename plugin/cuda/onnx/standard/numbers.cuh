// Scalar functions that mean the same for every type of number.
#pragma once

#include <type_traits>

#include "cuda/runtime/launch.cuh"

#pragma nv_diag_suppress 186, 514  // templates compare unsigned numbers with zero

namespace spillway::cuda {

template <class T>
__device__ T magnitude(T a) {
  if constexpr (std::is_integral_v<T>) {
    return a < 0 ? -a : a;
  } else {
    return fabs(a);
  }
}

// These two give NaN if either argument is.
template <class T>
__device__ T larger(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
__device__ T smaller(T a, T b) {
  return a < b || a != a ? a : b;
}

// ONNX's Cast. Integers wrap around.
template <class To, class From>
__device__ To convert(From value) {
  if constexpr (std::is_class_v<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_class_v<To> && !std::is_same_v<From, double>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && sizeof(To) < 4) {
    return static_cast<To>(static_cast<int32_t>(value));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace spillway::cuda
