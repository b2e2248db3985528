// Copies experts from the host tier to the device, on a stream of its own.
#pragma once

#include <utility>

#include "cuda/runtime/runtime.h"
#include "experts/policy/host_store.h"

namespace spillway::offload {

class Uploader {
 public:
  // Until `expose` succeeds, copies pass through at most `staging_bytes` of pinned memory.
  Uploader(HostStore& store, int64_t staging_bytes);
  ~Uploader() { drain(); }

  // Makes every tensor of the store readable by the GPU: files are registered, the others moved to pinned
  // memory.
  void expose();
  bool exposed() const { return exposed_; }

  // Starts filling a slot. `parallel`, if given, helps with staging.
  void upload(int layer, int expert, uint8_t* slot, Parallel* parallel);
  cuda::Stream stream() const { return stream_.get(); }

  int64_t take_uploaded_bytes() { return std::exchange(uploaded_bytes_, 0); }

  // Waits for the copies in flight, before their memory goes.
  void drain() noexcept;

 private:
  struct Buffer {
    cuda::Owned<uint8_t> bytes;
    cuda::Event sent;
  };

  HostStore& store_;
  int64_t uploaded_bytes_ = 0;
  bool exposed_ = false;
  std::vector<cuda::Owned<const uint8_t>> registered_;
  std::vector<cuda::Owned<uint8_t>> pinned_tensors_;
  Buffer buffers_[4];
  int64_t buffer_bytes_;
  size_t turn_ = 0;
  cuda::Owned<CUstream_st> stream_ = cuda::create_stream();
};

}  // namespace spillway::offload
