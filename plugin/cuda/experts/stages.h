// The stages that experts.cu strings together.
#pragma once

#include "cuda/experts/experts.h"

namespace spillway::cuda {

// Chooses the experts of up to kFewRows rows, and makes one task slot a route. `staging` receives the misses.
void route_step(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace,
                const uint8_t* staging, bool decode, int capacity, Stream stream);

// Brings in the misses that `route_step` found: part of each over PCIe, the rest as results from the CPU.
void serve_misses(const PlacedLayer& placed, const MissPath& path, const ExpertCall& call,
                  const Workspace& workspace, Stream stream);

}  // namespace spillway::cuda
