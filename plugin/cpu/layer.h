// A whole Mixture-of-Experts layer on the CPU.
#pragma once

#include "cpu/experts.h"

namespace spillway::cpu {

// Route r of a batch belongs to row r / top_k; a row's routes are in the order of their scores.
struct Route {
  int expert;
  float weight;
};

// Applies `layer.routing` to `rows` rows of scores, and of mixing values where those are not null.
void route(const ExpertLayer& layer, const void* scores, const void* mixing, DType type, int rows,
           Route* routes, Parallel& parallel);

// `input` and `output` are [rows, layer.width()].
void run_layer(const ExpertLayer& layer, const Route* routes, const void* input, void* output, DType type,
               int rows, Precision precision, Parallel& parallel);

}  // namespace spillway::cpu
