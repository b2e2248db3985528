// Hyper-connections with a Sinkhorn iteration, in float32.
#pragma once

#include "base/parallel.h"
#include "problems/streams.h"

namespace spillway::cpu {

void run(const StreamUpdate& problem, Parallel& parallel);
void run(const StreamCollapse& problem, Parallel& parallel);

}  // namespace spillway::cpu
