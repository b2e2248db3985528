// Brings a store's files into the page cache in the background, so that registering them will be quick.
#pragma once

#include <atomic>
#include <thread>

#include "experts/policy/host_store.h"

namespace spillway::offload {

// Whether nearly all of the store is in memory already.
bool is_cached(std::span<const HostStore::Tensor> tensors);

class ReadAhead {
 public:
  // Every tensor has a file, which outlives this object.
  explicit ReadAhead(std::span<const HostStore::Tensor> tensors);

  // Also after a failed read, which whoever needs those bytes will meet again.
  bool done() const { return done_; }

 private:
  std::atomic<bool> done_ = false;
  std::jthread thread_;
};

}  // namespace spillway::offload
