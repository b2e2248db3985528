// Measures how fast this machine moves bytes, which bounds the speed of any model on it.
#pragma once

#include <optional>

namespace spillway::ops {

// In bytes a second. Those that involve a GPU are 0 without one.
struct Ceilings {
  double device_memory = 0;  // reads plus writes of a copy
  double upload = 0;         // from pinned memory
  double host_read = 0;      // by every usable core
  double combined = 0;       // uploads plus the other cores' reads, at once
};

// Takes about a second, and up to 1 GiB on the host and on the GPU, which is given by its ordinal.
Ceilings measure_ceilings(std::optional<int> gpu);

}  // namespace spillway::ops
