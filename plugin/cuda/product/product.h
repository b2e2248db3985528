// The one quantized matrix product behind MatMulPacked and every expert projection.
#pragma once

#include "base/tactic.h"
#include "cuda/product/task.h"
#include "cuda/runtime/runtime.h"
#include "formats/experts.h"

namespace spillway::cuda {

// For each route r of each task, output[r] = epilogue(input[r / routes_per_row] * bank^T * factor + bias).
struct Product {
  enum class Epilogue {
    activate,     // activation(sum), in `type`
    pair,         // activation(sum, sum of `up`), in `type`; both banks have one format
    raw,          // the sum, in float32
    gate_stored,  // activation(sum, stored_up[r]), in `type`
  };

  // What the kernel before this one in the stream may still be writing. With `nothing` the two run side by
  // side, so that one must be another product of the same input.
  enum class Pending { anything, input, missed_experts, nothing };

  // Where launches cannot overlap within a stream, a step's hits and its misses each have their own.
  enum class Tasks { all, hits, misses };

  Bank bank, up;  // their planes are not read; a pair differ in `first`, bias and factor alone
  // Where their parts are: within a task's slot, or without tasks, in memory.
  uintptr_t places[kParts] = {}, up_places[kParts] = {};
  Projection projection = kGate;  // which one `bank` is
  Epilogue epilogue = Epilogue::activate;
  Activation activation;

  // Without tasks the product is dense: `bank` against routes 0 to `rows`. With them, no task
  // has more than `rows` routes.
  const Task* tasks = nullptr;
  Tasks wanted = Tasks::all;
  const int* sorted_routes = nullptr;  // null where route r is the r-th
  int task_count = 0, rows = 0, routes_per_row = 1;
  // A dense product may have a matrix for each of several heads, `head_bytes` apart. Route r then belongs to
  // head r % heads, and `rows` counts those of one head.
  int heads = 1;
  int64_t head_bytes = 0;
  // What the launch is shaped for. Unlike `task_count` it does not depend on what is resident, and as the
  // shape sets the order of the sums, neither do the results.
  int usual_task_count = 1;
  bool few = true;            // tasks hold at most kFewRows routes, else many_rows(type)
  int warps = 0, stages = 0;  // as in Tactic

  const void* input = nullptr;
  int input_pitch = 0;  // from row to row, a multiple of 16 bytes; 0 for the bank's columns
  const float* stored_up = nullptr;
  void* output = nullptr;
  int output_pitch = 0;  // likewise, in any elements; 0 for the bank's rows
  DType type = DType::undefined;
  bool round_weights = false;
  Pending pending = Pending::anything;
  int scale_bytes = 0;  // of one scale; `multiply` sets it

  // How many tiles of `capacity` routes there are.
  int route_tiles(int capacity) const { return tasks ? task_count : ceil_div(rows, capacity) * heads; }
  int usual_route_tiles(int capacity) const { return tasks ? usual_task_count : route_tiles(capacity); }
};

// The most blocks that share the columns of one tile.
inline constexpr int kMostSplits = 6;

void multiply(Product product, Stream stream);

}  // namespace spillway::cuda
