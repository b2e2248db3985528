#pragma once

#include "base/dtype.h"

namespace spillway::cuda {

// The most routes in one task, for the kernel of few rows and for that of many.
inline constexpr int kFewRows = 8;
SPILLWAY_SHARED constexpr int many_rows(DType type) { return type == DType::f32 ? 64 : 128; }

// One expert against some of the routes that chose it. Route r belongs to input row r / top_k.
struct Task {
  const uint8_t* slot;
  int expert;
  int first, count;  // within the list of routes sorted by expert; no routes: nothing to do
  // For a missed expert, how many leading rows of gate and up, and of down, the CPU computes.
  int cpu_inner, cpu_outer;
  bool missed;  // its weights are still arriving when the product starts
};

}  // namespace spillway::cuda
