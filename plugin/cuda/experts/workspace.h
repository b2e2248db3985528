// The device memory of one execution of an expert layer. The planner uses this too, with or without a GPU.
#pragma once

#include "cuda/experts/journal.h"

namespace spillway::cuda {

inline bool gate_and_up_differ(const ExpertLayer& layer) {
  const Bank &gate = layer.banks[kGate], &up = layer.banks[kUp];
  return layer.gated() && (gate.format != up.format || gate.scaling != up.scaling);
}

struct Workspace {
  float* weights;  // of each route
  int* chosen;     // each route's expert; once the routes are sorted, the list of those that are lent
  int* sorted_routes;
  Task* tasks;
  void* inner;       // [routes, inner] of the activation type
  float* stored_up;  // likewise in float32, where gate and up differ in format
  void* outer;       // [routes, width]
  DType outer_type;  // float32 in a step, else the activation type, which halves a long prompt's workspace
  int64_t bytes = 0;

  // With a null `memory` this only measures.
  Workspace(const ExpertLayer& layer, int rows, DType type, void* memory)
      : outer_type(rows <= kStepRows ? DType::f32 : type) {
    const int64_t routes = int64_t{rows} * layer.routing.top_k;
    const auto take = [&]<class T>(T*& part, int64_t size) {
      part = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(memory) + bytes);
      bytes += round_up(size, 256);
    };
    take(weights, routes * sizeof(float));
    take(chosen, routes * sizeof(int));
    take(sorted_routes, routes * sizeof(int));
    take(tasks, routes * sizeof(Task));
    take(inner, routes * layer.inner() * size_of(type));
    take(stored_up, gate_and_up_differ(layer) ? routes * layer.inner() * sizeof(float) : 0);
    take(outer, routes * layer.width() * size_of(outer_type));
  }
};

// What the automatic working memory has room for: a prompt of 4,096 rows, as one batch.
inline int64_t prompt_workspace_bytes(const ExpertLayer& layer, DType type) {
  return Workspace(layer, 4096, type, nullptr).bytes;
}

}  // namespace spillway::cuda
