// How much of a session's experts goes to the device.
#pragma once

#include <span>
#include <vector>

#include "offload/options.h"

namespace spillway::offload {

struct LayerSize {
  int experts, top_k;
  int64_t slot_bytes;
};

// Layers whose experts have one size compete for the same slots.
struct SizeClass {
  int64_t slot_bytes;
  int experts = 0, slots = 0;
};

struct Plan {
  std::vector<SizeClass> classes;
  std::vector<int> class_of_layer;
  int64_t expert_bytes = 0, cache_bytes = 0;
  int64_t largest_slot = 0;
  int top_k = 0;              // the largest
  int64_t row_bytes = 0;      // the most that one row's experts take in any layer
  int64_t working_bytes = 0;  // through which missed experts pass

  bool offloads() const { return cache_bytes < expert_bytes; }
};

// Throws an error naming the option or the shortage if the experts can be neither resident nor offloaded.
Plan make_plan(std::span<const LayerSize> layers, const Options& options, int64_t free_bytes,
               int64_t total_bytes);

}  // namespace spillway::offload
