// A whole Mixture-of-Experts layer on the CPU.
#pragma once

#include "cpu/experts.h"

namespace spillway::cpu {

// Route r of a batch belongs to row r / top_k; a row's routes are in the order of their scores.
struct Route {
  int expert;
  float weight;
};

// Applies `layer.routing` to the call's scores.
void route(const ExpertLayer& layer, const ExpertCall& call, Route* routes, Parallel& parallel);

// `input` and `output` are [rows, layer.width()].
void run_layer(const ExpertLayer& layer, const Route* routes, const void* input, void* output, DType type,
               int rows, Precision precision, Parallel& parallel);

}  // namespace spillway::cpu
