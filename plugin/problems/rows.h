// The work on whole rows between a decoder's products.
#pragma once

#include "base/dtype.h"
#include "problems/fault.h"

namespace spillway::problems {

// Groups of columns within the rows of a wider matrix, such as the queries within Q, K and V. In elements.
struct View {
  const void* data;  // the first group of the first row; null for none
  int row_step, group_step;

  SPILLWAY_SHARED int64_t operator()(int64_t row, int group) const {
    return row * row_step + group * group_step;
  }
};

// sum = residual * residual_scale + (branch + second * sigmoid(second_gate)) * branch_scale, and its RMS
// norm. With `branch_weight`, the branch first has an RMS norm of its own.
struct ResidualNorm {
  const float *residual, *weight;  // [rows, width] and [width]; the width is a multiple of 8
  const void *branch, *second;     // [rows, width] of `branch_type`, or null
  const float* second_gate;        // [rows], or null for a factor of 1
  const float* branch_weight;      // [width] or null
  float* sum;
  void* normalized;  // of `type`
  DType branch_type, type;
  int rows, width;
  float residual_scale, branch_scale, epsilon;
};

// Each group of the input, through an RMS norm if there is a weight, times the activated gate if there is
// one.
struct NormGate {
  enum class Gate { silu, sigmoid, gelu };

  View input, gate;
  const float* weight;  // [size], [groups, size] or null
  int weight_step;      // from group to group
  void* output;         // [rows, groups, size]
  DType type;
  int rows, groups, size;
  float epsilon;
  Gate activation;
  bool gate_first;  // the norm is of the gated input
};

// The cosines and the sines by which rotary attention turns each token, times `magnitude`.
struct Rotations {
  const int32_t* positions;   // [tokens]
  const double* frequencies;  // [pairs], in radians a position
  void* output;               // [2, tokens, pairs]
  DType type;
  int tokens, pairs;
  float magnitude;
};

}  // namespace spillway::problems
