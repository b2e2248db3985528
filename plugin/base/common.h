// The few definitions that host and device code both need.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SPILLWAY_SHARED __host__ __device__ __forceinline__
#else
#define SPILLWAY_SHARED inline
#endif

namespace spillway {

// Host code calls into cuda/ under `if constexpr (kWithCuda)`, so that it links without it.
inline constexpr bool kWithCuda = SPILLWAY_CUDA;

template <class A, class B>
SPILLWAY_SHARED constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
SPILLWAY_SHARED constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

}  // namespace spillway
