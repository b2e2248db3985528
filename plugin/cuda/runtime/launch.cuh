// How every kernel is launched, and the device helpers that all of them share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "base/dtype.h"
#include "base/error.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

// From sm_90 on, a kernel may start while its predecessor in the stream still runs. Before this call
// it must neither read what earlier kernels write nor write global memory. Every kernel makes the call.
__device__ __forceinline__ void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start before this one has called `await_previous`. That one then cannot count on the
// end of the one before this.
__device__ __forceinline__ void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  dim3 blocks, threads;
  int shared_bytes = 0;
  dim3 cluster;  // more than one block needs sm_90
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream, const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  if (grid.shared_bytes > 32 << 10)
    allow_shared_bytes(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {grid.cluster.x, grid.cluster.y, grid.cluster.z};
  const bool clustered = grid.cluster.x * grid.cluster.y * grid.cluster.z > 1;
  const cudaLaunchConfig_t config{
      grid.blocks, grid.threads, size_t(grid.shared_bytes),
      stream,      attributes,   properties().architecture >= 90 ? 1u + clustered : 0u};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "a kernel launch");
}

template <class T>
inline constexpr DType kTypeOf = std::is_same_v<T, float>    ? DType::f32
                                 : std::is_same_v<T, __half> ? DType::f16
                                                             : DType::bf16;

// Calls `body` with a value of the tensor's element type: visit_half(type, [&]<class T>(T) { ... }).
template <class Body>
void visit_half(DType type, Body&& body) {
  require(is_half(type), "expected float16 or bfloat16, got ", type);
  type == DType::f16 ? body(__half{}) : body(__nv_bfloat16{});
}

template <class Body>
void visit_float(DType type, Body&& body) {
  type == DType::f32 ? body(float{}) : visit_half(type, body);
}

// For the cold parts of a kernel, where a branch costs less than an instantiation for each type.
__device__ __forceinline__ float load_float(const void* data, DType type, int64_t index) {
  __builtin_assume(is_float(type));
  return load_number(static_cast<const uint8_t*>(data), type, index);
}

__device__ __forceinline__ void store_float(void* data, DType type, int64_t index, float value) {
  if (type == DType::f32) {
    static_cast<float*>(data)[index] = value;
  } else if (type == DType::f16) {
    static_cast<__half*>(data)[index] = __half(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[index] = __nv_bfloat16(value);
  }
}

__device__ __forceinline__ float warp_sum(float value) {
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
  for (int step = kWarp / 2; step > 0; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

__device__ __forceinline__ void report(Fault* fault, Fault::Code code, int64_t value) {
  fault->value = value;
  fault->code = code;
}

}  // namespace spillway::cuda
