// Replays recorded routes through the cache policy, with no device and no weights.
#pragma once

#include "experts/policy/plan.h"

namespace spillway::offload {

struct Traffic {
  uint64_t hits = 0, misses = 0, promotions = 0;  // as in Statistics
};

// `routes` holds, for each token and each layer, `top_k` expert ids. Every token is a decode step.
Traffic simulate(std::span<const LayerSize> layers, const Options& options, const Plan& plan,
                 std::span<const uint16_t> routes);

}  // namespace spillway::offload
