#pragma once

namespace spillway::cuda {

// Keys's cubic convolution, for a sample at this distance.
__device__ __forceinline__ float cubic_weight(float distance, float a) {
  const float x = fabsf(distance);
  return x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? a * (x - 1) * (x - 2) * (x - 2) : 0;
}

}  // namespace spillway::cuda
