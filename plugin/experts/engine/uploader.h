// Copies experts to the device, on a stream of its own.
#pragma once

#include <utility>

#include "cuda/runtime/host_memory.h"
#include "experts/policy/host_store.h"

namespace spillway::offload {

class Uploader {
 public:
  // What is not pinned passes through at most `staging_bytes` that are.
  Uploader(const HostStore& store, int64_t staging_bytes);
  ~Uploader() { drain(); }

  // These start filling a slot: from the store, or from a copy of the slot if there is one. `parallel`, if
  // given, helps with staging.
  void stage(int layer, int expert, const uint8_t* copy, uint8_t* slot, Parallel* parallel);
  // The same where the source is pinned. The copies start with the next `flush`.
  void send(int layer, int expert, const uint8_t* copy, uint8_t* slot);
  void flush() { batch_.start(stream()); }

  cuda::Stream stream() const { return stream_.get(); }

  int64_t take_uploaded_bytes() { return std::exchange(uploaded_bytes_, 0); }

  // Waits for the copies in flight, before their memory goes, and drops those that have not started.
  void drain() noexcept;

 private:
  struct Buffer {
    cuda::Owned<uint8_t> bytes;
    cuda::Event sent;
  };

  const HostStore& store_;
  int64_t uploaded_bytes_ = 0;
  cuda::CopyBatch batch_;
  Buffer buffers_[4];
  int64_t buffer_bytes_;
  size_t turn_ = 0;
  cuda::Owned<CUstream_st> stream_ = cuda::create_stream();
};

}  // namespace spillway::offload
