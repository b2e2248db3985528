// What kind of machine the current GPU is in, and how much of its memory may be taken.
#pragma once

#include <cstdint>

namespace spillway::cuda {

struct Card {
  bool has_watchdog;  // it drives a display or runs under WDDM, so a kernel may take about 2 s at most
  bool unified;       // its memory is the host's
  bool maps_pages;    // it has CUDA's virtual memory calls, which some virtual GPUs lack
};

Card card();

struct MemoryCapacity {
  int64_t total, free;
};

// `free` leaves out what the desktop, or on unified memory the system, should keep.
MemoryCapacity memory_capacity();

// WDDM grants more than the card has, and moves the excess to host memory, where it is several times slower.
// This refuses it, with the error of `out_of_memory`.
void require_within_card(int64_t bytes, const char* purpose);
[[noreturn]] void out_of_memory(int64_t bytes, const char* purpose);

}  // namespace spillway::cuda
