// A prefix sum over the threads of a block.
#pragma once

#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {

inline constexpr int kScanThreads = kWarp * kWarp;

struct Scan {
  int before, total;
};

// All of the block's kScanThreads threads make the call, which is also a barrier.
__device__ inline Scan scan_block(int value) {
  __shared__ int totals[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  int sum = value;
  for (int step = 1; step < kWarp; step *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, sum, step);
    if (lane >= step) sum += lower;
  }
  if (lane == kWarp - 1) totals[warp] = sum;
  __syncthreads();
  const int total = totals[lane];
  __syncthreads();
  return {sum - value + __reduce_add_sync(kAllLanes, lane < warp ? total : 0),
          __reduce_add_sync(kAllLanes, total)};
}

}  // namespace spillway::cuda
