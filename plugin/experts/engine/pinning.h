// The two ways in which experts get into host memory that the GPU can read. Both leave the driver some room
// to pin more, which the rest of a session needs.
#pragma once

#include <stop_token>

#include "cuda/runtime/host_memory.h"
#include "experts/policy/host_cache.h"

namespace spillway::offload {

// All of a store: its files' mappings are registered, and its other tensors moved to pinned memory.
class PinnedStore {
 public:
  // Throws if the driver refuses any of it, or if asked to stop.
  explicit PinnedStore(HostStore& store, const std::stop_token& stop = {});

  const uint8_t* on_device(const uint8_t* on_host) const;

 private:
  std::map<const uint8_t*, std::pair<const uint8_t*, cuda::Registered>> ranges_;  // with their ends
  std::vector<cuda::Owned<uint8_t>> copies_;
};

// Memory for a HostCache, of which as much is pinned as the driver and `most_pinned` allow.
class SlotMemory {
 public:
  // Unless it `keeps_pageable` slots, the pools end where the pinning does.
  SlotMemory(std::vector<HostCache::Pool> pools, int64_t most_pinned, bool keeps_pageable);

  const std::vector<HostCache::Pool>& pools() const { return pools_; }
  int64_t bytes() const { return bytes_; }
  int64_t pinned_bytes() const { return pinned_bytes_; }

 private:
  std::vector<HostCache::Pool> pools_;
  std::vector<std::shared_ptr<uint8_t>> pieces_;
  std::vector<cuda::Registered> registered_;
  int64_t bytes_ = 0, pinned_bytes_ = 0;
};

}  // namespace spillway::offload
