// Hyper-connections with a Sinkhorn iteration.
#pragma once

#include "cuda/runtime/runtime.h"
#include "problems/streams.h"

namespace spillway::cuda {

void run(const StreamUpdate& problem, Stream stream);
void run(const StreamCollapse& problem, Stream stream);

}  // namespace spillway::cuda
