// Host memory that the GPU can reach, and copies from it.
#pragma once

#include <vector>

#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

// Whole pages that are pinned while this lives. Under WSL2 kernels see them at another address.
struct Registered {
  Owned<const uint8_t> on_host;
  const uint8_t* on_device;
};

// Throws if the driver refuses, and leaves no error pending.
Registered register_pages(const uint8_t* start, int64_t bytes, bool writable);

// Copies from pinned memory to the device that start with one call, which keeps the link fuller.
class CopyBatch {
 public:
  void add(void* to, const void* from, int64_t bytes);
  void start(Stream stream);  // in any order; the batch is then empty

 private:
  std::vector<void*> targets_;
  std::vector<const void*> sources_;
  std::vector<size_t> sizes_;
};

}  // namespace spillway::cuda
