// With SPILLWAY_IMITATIONS the linker puts these in place of CUDA's functions. The variable SPILLWAY_IMITATE
// then names what any GPU is to behave like, in any combination:
//
//   small    the multiprocessors and shared memory of a small consumer card
//   display  a card with a watchdog
//   unified  a GPU that shares the host's memory
//   wsl2     `display`; registered files have another address on the device; at most SPILLWAY_PINNED_MIB
//            (1,024) can be pinned; and a refusal leaves an error pending
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

namespace {

constexpr int kMultiprocessors = 28, kSharedBytes = 99 << 10;

bool imitates(const char* name) {
  const char* const names = std::getenv("SPILLWAY_IMITATE");
  return names && std::strstr(names, name);
}

struct Pinned {
  size_t bytes;
  void* alias;  // a second mapping of the same pages, which is the one that the driver knows; or null
};

std::mutex mutex;
std::map<void*, Pinned> pinned;  // under wsl2
thread_local cudaError_t pending = cudaSuccess;

bool may_pin(size_t bytes) {
  const char* const limit = std::getenv("SPILLWAY_PINNED_MIB");
  for (const auto& [start, each] : pinned) bytes += each.bytes;
  if (bytes <= size_t(limit ? std::atoi(limit) : 1024) << 20) return true;
  pending = cudaErrorMemoryAllocation;
  return false;
}

Pinned forget(void* start) {
  const std::lock_guard lock(mutex);
  const auto found = pinned.extract(start);
  return found ? found.mapped() : Pinned{};
}

}  // namespace

extern "C" {

decltype(cudaDeviceGetAttribute) __real_cudaDeviceGetAttribute;
decltype(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;
decltype(cudaGetLastError) __real_cudaGetLastError;
cudaError_t __real_cudaHostAlloc(void**, size_t, unsigned);
decltype(cudaFreeHost) __real_cudaFreeHost;
decltype(cudaHostRegister) __real_cudaHostRegister;
decltype(cudaHostUnregister) __real_cudaHostUnregister;
cudaError_t __real_cudaHostGetDevicePointer(void**, void*, unsigned);

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  if (const cudaError_t status = __real_cudaDeviceGetAttribute(value, which, device)) return status;
  if (imitates("small")) {
    if (which == cudaDevAttrMultiProcessorCount) *value = std::min(*value, kMultiprocessors);
    if (which == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = std::min(*value, kSharedBytes);
  }
  if (which == cudaDevAttrKernelExecTimeout) *value |= imitates("display") || imitates("wsl2");
  if (which == cudaDevAttrIntegrated) *value |= imitates("unified");
  return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** arguments) {
  if (pending) return pending;
  if (imitates("small")) {
    cudaFuncAttributes attributes;
    if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel)) return status;
    if (attributes.sharedSizeBytes + config->dynamicSmemBytes > kSharedBytes)
      return cudaErrorLaunchOutOfResources;
  }
  return __real_cudaLaunchKernelExC(config, kernel, arguments);
}

cudaError_t __wrap_cudaGetLastError() {
  const cudaError_t real = __real_cudaGetLastError();
  return pending ? std::exchange(pending, cudaSuccess) : real;
}

cudaError_t __wrap_cudaHostAlloc(void** start, size_t bytes, unsigned flags) {
  if (!imitates("wsl2")) return __real_cudaHostAlloc(start, bytes, flags);
  const std::lock_guard lock(mutex);
  if (!may_pin(bytes)) return pending;
  const cudaError_t status = __real_cudaHostAlloc(start, bytes, flags);
  if (status == cudaSuccess) pinned[*start] = {bytes, nullptr};
  return status;
}

cudaError_t __wrap_cudaFreeHost(void* start) {
  forget(start);
  return __real_cudaFreeHost(start);
}

// Only a shared mapping can be mapped twice.
cudaError_t __wrap_cudaHostRegister(void* start, size_t bytes, unsigned flags) {
  if (!imitates("wsl2")) return __real_cudaHostRegister(start, bytes, flags);
  const std::lock_guard lock(mutex);
  if (!may_pin(bytes)) return pending;
  void* alias = flags & cudaHostRegisterReadOnly ? mremap(start, 0, bytes, MREMAP_MAYMOVE) : nullptr;
  if (alias == MAP_FAILED) return cudaErrorInvalidValue;
  const cudaError_t status = __real_cudaHostRegister(alias ? alias : start, bytes, flags);
  if (status == cudaSuccess) pinned[start] = {bytes, alias};
  return status;
}

cudaError_t __wrap_cudaHostUnregister(void* start) {
  const auto [bytes, alias] = forget(start);
  const cudaError_t status = __real_cudaHostUnregister(alias ? alias : start);
  if (alias) munmap(alias, bytes);
  return status;
}

cudaError_t __wrap_cudaHostGetDevicePointer(void** address, void* start, unsigned flags) {
  const std::lock_guard lock(mutex);
  const auto found = pinned.find(start);
  const bool has_alias = found != pinned.end() && found->second.alias;
  return __real_cudaHostGetDevicePointer(address, has_alias ? found->second.alias : start, flags);
}

// Tells the tests that this build has the imitations.
__attribute__((visibility("default"))) void spillway_private_imitates() {}
}
