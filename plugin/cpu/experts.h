// Expert kernels for the CPU. The CPU device runs whole layers; a GPU session runs parts of missed experts.
#pragma once

#include <span>

#include "base/parallel.h"
#include "formats/experts.h"

namespace spillway::cpu {

// How weights and activations meet. Sums are always float32.
struct Precision {
  bool quantize_activations = true;  // to blocks of int16, against quantized weights
  DType round_weights = DType::f32;  // a half type rounds each decoded weight to it, and turns the above off
};

// One expert and the routes that chose it. Route r belongs to input row r / top_k.
struct ExpertTask {
  int expert;
  ExpertWeights weights;
  std::span<const int> routes;
};

// For each route r of the tasks, inner[r * layer.inner() + j] = activation(gate, up) for j in [0, count).
// `input` is [rows, layer.width()].
void expand(const ExpertLayer& layer, std::span<const ExpertTask> tasks, const float* input, int rows,
            int count, float* inner, Precision precision, Parallel& parallel);

// For each route r of the tasks, outer[r * layer.width() + j] = down(row r of inner) for j in [0, count),
// with its bias and without the route's weight.
void contract(const ExpertLayer& layer, std::span<const ExpertTask> tasks, const float* inner, int count,
              float* outer, Precision precision, Parallel& parallel);

}  // namespace spillway::cpu
