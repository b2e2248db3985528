#include "cuda/runtime/host_memory.h"

#include <cuda_runtime_api.h>

#include <utility>

namespace spillway::cuda {

Registered register_pages(const uint8_t* start, int64_t bytes, bool writable) {
  const unsigned flags =
      cudaHostRegisterMapped | cudaHostRegisterPortable | (writable ? 0 : cudaHostRegisterReadOnly);
  check(cudaHostRegister(const_cast<uint8_t*>(start), bytes, flags), "pinning the experts");
  Owned<const uint8_t> on_host =
      own(start, [](const uint8_t* data) { cudaHostUnregister(const_cast<uint8_t*>(data)); });
  void* on_device;
  check(cudaHostGetDevicePointer(&on_device, const_cast<uint8_t*>(start), 0), "cudaHostGetDevicePointer");
  return {std::move(on_host), static_cast<const uint8_t*>(on_device)};
}

void CopyBatch::add(void* to, const void* from, int64_t bytes) {
  targets_.push_back(to);
  sources_.push_back(from);
  sizes_.push_back(bytes);
}

void CopyBatch::start(Stream stream) {
  const CopyBatch all = std::exchange(*this, {});
  if (all.sizes_.empty()) return;
  cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream};
  size_t first = 0;  // of the copies that have those
  check(cudaMemcpyBatchAsync(all.targets_.data(), all.sources_.data(), all.sizes_.data(), all.sizes_.size(),
                             &attributes, &first, 1, stream),
        "copying experts");
}

}  // namespace spillway::cuda
