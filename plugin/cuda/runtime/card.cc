#include "cuda/runtime/card.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "base/error.h"
#include "base/os.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {
namespace {

constexpr int64_t kForDesktop = 512 << 20, kForSystem = int64_t{2} << 30;

bool has(cudaDeviceAttr which) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, current_device()), "cudaDeviceGetAttribute");
  return value != 0;
}

MemoryCapacity reported_capacity() {
  size_t free, total;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return {static_cast<int64_t>(total), static_cast<int64_t>(free)};
}

}  // namespace

Card card() {
  int maps_pages = 0;
  driver().device_attribute(&maps_pages, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                            current_device());
  return {.has_watchdog = has(cudaDevAttrKernelExecTimeout) || os::is_under_windows(),
          .unified = has(cudaDevAttrIntegrated),
          .maps_pages = maps_pages != 0};
}

MemoryCapacity memory_capacity() {
  auto [total, free] = reported_capacity();
  const Card kind = card();
  if (kind.unified) {  // CUDA counts the page cache as taken
    free = std::min(total, os::available_memory()) - std::min(kForSystem, total / 8);
  } else if (kind.has_watchdog) {
    free -= kForDesktop;
  }
  return {total, std::max<int64_t>(free, 0)};
}

void require_within_card(int64_t bytes, const char* purpose) {
  const Card kind = card();
  if (kind.has_watchdog && !kind.unified && bytes > reported_capacity().free) out_of_memory(bytes, purpose);
}

void out_of_memory(int64_t bytes, const char* purpose) {
  fail("out of device memory: ", bytes, " bytes are needed for ", purpose, " and ", reported_capacity().free,
       " are free");
}

}  // namespace spillway::cuda
