// Reads expert-profile.bin, a ranking of experts by use. docs/offload.md gives the format.
#pragma once

#include "experts/policy/plan.h"

namespace spillway::offload {

struct ExpertId {
  int layer, expert;
};

// Most used first. Throws an error naming the file if it is damaged or was made for other layers.
std::vector<ExpertId> read_profile(const std::string& path, std::span<const LayerSize> layers);

}  // namespace spillway::offload
