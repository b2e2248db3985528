// The stages that experts.cu strings together.
#pragma once

#include "cuda/experts/experts.h"

namespace spillway::cuda {

struct StepShape {
  const uint8_t* staging;  // receives the misses
  bool decode;             // as in Record
  int capacity, tasks;     // the most routes of a task, and the most tasks that the routes can make
};

// Chooses the experts of a step's rows, and makes their tasks. Those left over have no routes.
void route_step(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace,
                StepShape shape, Stream stream);

// Brings in the misses that `route_step` found: part of each over PCIe, the rest as results from the CPU.
void serve_misses(const PlacedLayer& placed, const MissPath& path, const ExpertCall& call,
                  const Workspace& workspace, Stream stream);

}  // namespace spillway::cuda
