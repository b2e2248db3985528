#pragma once

#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {

// As row_sum(), once in a kernel. NaN is passed over.
__device__ __forceinline__ float row_max(float value) {
#pragma unroll 1
  for (int step = min(blockDim.x, kWarp) / 2; step > 0; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  if (blockDim.x <= kWarp) return value;
  __shared__ float of_warps[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  if (lane == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_max(lane < blockDim.x / kWarp ? of_warps[lane] : -INFINITY);
}

}  // namespace spillway::cuda
