// With SPILLWAY_SMALL_GPU the linker puts these in place of CUDA's functions, and any GPU then has the
// multiprocessors and the shared memory of a small consumer card.
#include <cuda_runtime_api.h>

#include <algorithm>

namespace {
constexpr int kMultiprocessors = 28, kSharedBytes = 99 << 10;
}

extern "C" {

decltype(cudaDeviceGetAttribute) __real_cudaDeviceGetAttribute;
decltype(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  if (const cudaError_t status = __real_cudaDeviceGetAttribute(value, which, device)) return status;
  if (which == cudaDevAttrMultiProcessorCount) *value = std::min(*value, kMultiprocessors);
  if (which == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = std::min(*value, kSharedBytes);
  return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** arguments) {
  cudaFuncAttributes attributes;
  if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel)) return status;
  if (attributes.sharedSizeBytes + config->dynamicSmemBytes > kSharedBytes)
    return cudaErrorLaunchOutOfResources;
  return __real_cudaLaunchKernelExC(config, kernel, arguments);
}
}
