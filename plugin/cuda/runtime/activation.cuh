// Activations to the full precision of float, for the operators that are nothing else.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "formats/activation.h"

namespace spillway::cuda {

// The exponential never overflows, so the negative tail keeps its precision.
__device__ __forceinline__ float precise_sigmoid(float x) {
  const float small = expf(-fabsf(x));
  return __fdividef(x < 0 ? small : 1.f, 1.f + small);
}

// Not inlined, as it is long and its callers are unrolled.
static __device__ __noinline__ __attribute__((unused)) float activate(Activation activation, float x) {
  return activation.of_any_kind(x);
}

// A SiLU with its constants.
template <class T>
struct SwishOf : Activation {
  bool gated = true, round = false;

  // Comparisons, since fminf would turn NaN into the limit.
  __device__ float operator()(float a, float b) const {
    const float gate = a > limit ? limit : a, linear = b > limit ? limit : b < -limit ? -limit : b;
    float active = gate * precise_sigmoid(alpha * gate);
    if (round) active = static_cast<T>(active);
    return gated ? active * (beta == 0 ? linear : linear + beta) : active;
  }
};

}  // namespace spillway::cuda
