// Uploads a session's weights through pinned memory. Each thread fills one of its two buffers while the GPU
// takes the other.
#pragma once

#include <memory>

#include "cpu/worker_pool.h"
#include "cuda/runtime/runtime.h"
#include "experts/policy/options.h"

namespace spillway::ort {

class Loader {
 public:
  // The runtime copies weights between partitioning and making kernels, on the thread that opens the session,
  // and does not say whose they are. So that thread's uploads go to the result for as long as it lives.
  static std::shared_ptr<Loader> open(int ordinal, const Options::Loader& options, Log log);

  // Says whether this thread's loader took the copy. If so `from` is free, but `to` is filled only by
  // `finish`.
  static bool upload(int ordinal, void* to, const void* from, int64_t bytes);

  Loader(int ordinal, const Options::Loader& options, Log log);
  void finish();

 private:
  struct Buffer {
    uint8_t* data;
    cuda::Event sent;
  };

  struct Lane {
    Buffer buffers[2];
    cuda::Owned<CUstream_st> stream;
    int turn = 0;
  };

  void start();
  void copy(uint8_t* to, const uint8_t* from, int64_t bytes);

  const int ordinal_, threads_;
  const int64_t chunk_bytes_;
  const Log log_;
  int64_t loaded_bytes_ = 0;
  cuda::Owned<uint8_t> pinned_;  // freeing it waits for the device
  std::vector<Lane> lanes_;
  std::optional<cpu::WorkerPool> pool_;
};

}  // namespace spillway::ort
