// The one kernel that runs every Mixture-of-Experts operator.
#pragma once

#include "ops/operator.h"
#include "ops/quantized/expert_contract.h"

namespace spillway::ops {

std::unique_ptr<Kernel> create_expert_kernel(const Node& node, const ExpertContract& contract,
                                             Session& session);

}  // namespace spillway::ops
