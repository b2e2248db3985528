// How much of a session's experts goes to the device.
#pragma once

#include <span>
#include <vector>

#include "experts/policy/options.h"

namespace spillway::offload {

struct LayerSize {
  int experts, top_k;
  int64_t slot_bytes;
  std::string name;             // for node_overrides
  int64_t workspace_bytes = 0;  // of a long prompt
};

// What the session can still allocate, and what its runs will ask for besides the experts' own memory.
struct DeviceMemory {
  int64_t free_bytes;
  int64_t kv_cache_bytes = 0;
};

// Layers whose experts have one size compete for the same slots.
struct SizeClass {
  int64_t slot_bytes;
  int experts = 0, most_slots = 0, slots = 0;
};

struct Plan {
  struct Layer {
    int size_class, most_slots;
  };

  std::vector<SizeClass> classes;
  std::vector<Layer> layers;
  int64_t expert_bytes = 0, cache_bytes = 0;
  int64_t largest_slot = 0;
  int top_k = 0;          // the largest
  int64_t row_bytes = 0;  // the most that one row's experts take in any layer
  // Bounds a batch's workspace together with the missed experts that pass through. It is allocated once if
  // the session offloads; otherwise each run takes what it needs of it from the arena.
  int64_t working_bytes = 0;
  int64_t reserved_bytes = 0;  // left free by an automatic budget
  // The cache also has the working memory that is not in use, and shrinks for whatever else is allocated.
  bool lends = false;

  bool offloads() const { return cache_bytes < expert_bytes || lends; }
};

// With `lendable_bytes`, this does not count as free. It is left to CUDA, which loads kernels and builds
// graphs as a session runs.
inline constexpr int64_t kDriverBytes = 192 << 20;

// The classes of a plan whose cache has `budget` bytes.
std::vector<SizeClass> divide(std::vector<SizeClass> classes, int64_t budget);

// Throws an error naming the option or the shortage if the experts can be neither resident nor offloaded.
Plan make_plan(std::span<const LayerSize> layers, const Options& options, DeviceMemory memory);

}  // namespace spillway::offload
