#include <algorithm>

#include "cuda/experts/stages.h"
#include "cuda/product/product.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

using Epilogue = Product::Epilogue;
using Pending = Product::Pending;
using Tasks = Product::Tasks;

constexpr int kThreads = 128;

// Runs the tasks' projections. `pending` is what the kernel before the first of them leaves unfinished.
void project(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, int first,
             int count, int capacity, Pending pending, Stream stream, Tasks wanted = Tasks::all) {
  const ExpertLayer& layer = placed.layer;
  Product product{.up = layer.banks[kUp],
                  .activation = layer.activation,
                  .tasks = workspace.tasks + first,
                  .wanted = wanted,
                  .sorted_routes = capacity == 1 ? nullptr : workspace.sorted_routes,
                  .task_count = count,
                  .rows = capacity <= kFewRows ? std::min(call.rows, capacity) : call.rows,
                  .routes_per_row = layer.routing.top_k,
                  .usual_task_count = std::min(call.rows * layer.routing.top_k, layer.experts),
                  .few = capacity <= kFewRows,
                  .input = call.input,
                  .stored_up = workspace.stored_up,
                  .type = call.type,
                  .round_weights = placed.round_weights,
                  .pending = pending};
  std::ranges::copy(placed.layout.offsets[kUp], product.up_places);
  const auto run = [&](Projection projection, Epilogue epilogue, void* output) {
    product.bank = layer.banks[projection], product.projection = projection;
    std::ranges::copy(placed.layout.offsets[projection], product.places);
    product.epilogue = epilogue, product.output = output;
    multiply(product, stream);
    product.pending = Pending::input;
  };
  if (gate_and_up_differ(layer)) {
    run(kUp, Epilogue::raw, workspace.stored_up);
    run(kGate, Epilogue::gate_stored, workspace.inner);
  } else {
    run(kGate, layer.gated() ? Epilogue::pair : Epilogue::activate, workspace.inner);
  }
  product.input = workspace.inner, product.routes_per_row = 1;
  product.activation = {};
  run(kDown, workspace.outer_type == DType::f32 ? Epilogue::raw : Epilogue::activate, workspace.outer);
}

// A thread sums four columns of one row over its routes, in the order of their rank.
template <class Outer, class T>
__global__ void combine_kernel(const float* weights, const Outer* outer, T* output, int width, int top_k) {
  constexpr int kBatch = 8;  // loads in flight
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 4;
  weights += blockIdx.x * top_k, outer += int64_t{blockIdx.x} * top_k * width + column;
  await_previous();
  if (column >= width) return;
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kBatch) {
    float weight[kBatch];  // 0 for a dropped route, which has no result
    Vector<Outer, 4> y[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int rank = min(first + i, top_k - 1);
      weight[i] = weights[rank], y[i] = load_vector<4>(outer + rank * width);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      for (int j = 0; j < 4; ++j)
        sums[j] += weight[i] == 0 || first + i >= top_k ? 0 : weight[i] * float(y[i].at[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) output[int64_t{blockIdx.x} * width + column + j] = sums[j];
}

// In these two a thread has four columns of one lent route.
__global__ void lend_kernel(const ExpertCall call, const Workspace workspace, int width, int top_k,
                            float* to) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 4;
  await_previous();
  if (column >= width) return;
  const int64_t row = workspace.chosen[blockIdx.x] / top_k;
  const auto x = [&](int j) { return load_float(call.input, call.type, row * width + column + j); };
  *reinterpret_cast<float4*>(to + int64_t{blockIdx.x} * width + column) = {x(0), x(1), x(2), x(3)};
}

__global__ void take_back_kernel(const Workspace workspace, int width, const float* from) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 4;
  await_previous();
  if (column >= width) return;
  const int64_t route = workspace.chosen[blockIdx.x];
  const float4 y = __ldcv(reinterpret_cast<const float4*>(from + int64_t{blockIdx.x} * width + column));
  const auto store = [&](int j, float value) {
    store_float(workspace.outer, workspace.outer_type, route * width + column + j, value);
  };
  store(0, y.x), store(1, y.y), store(2, y.z), store(3, y.w);
}

// Each place is read once: reads of one line of the host's memory wait for each other.
__global__ void list_lent_kernel(const Workspace workspace, const int* places, int count) {
  await_previous();
  const int64_t at = thread_item();
  if (at < count) workspace.chosen[at] = workspace.sorted_routes[__ldcv(places + at)];
}

Grid four_columns_a_thread(int rows, int width) {
  return {dim3(rows, ceil_div(width, 4 * kThreads)), dim3(kThreads)};
}

__global__ void send_tasks_kernel(const uint64_t* from, uint64_t* to, int words) {
  await_previous();
  const int at = blockIdx.x * kThreads + threadIdx.x;
  if (at < words) to[at] = __ldcv(from + at);
}

}  // namespace

int rows_within(const ExpertLayer& layer, DType type, int64_t bytes) {
  constexpr int kMostRoutes = 1 << 17;  // their tasks fit a grid
  const auto fits = [&](int rows) { return Workspace(layer, rows, type, nullptr).bytes <= bytes; };
  // The size grows with the rows on either side of kStepRows, where the results change their type.
  int low = 1, high = fits(kStepRows) ? kMostRoutes / layer.routing.top_k : kStepRows;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    fits(middle) ? low = middle : high = middle - 1;
  }
  return low;
}

int task_capacity(const ExpertLayer& layer, int rows, DType type) {
  const bool few = int64_t{rows} * layer.routing.top_k <= int64_t{layer.experts} * kFewRows / 2;
  return few ? kFewRows : many_rows(type);
}

int most_tasks(const ExpertLayer& layer, int rows, DType type) {
  const int routes = rows * layer.routing.top_k;
  return std::min(routes, routes / task_capacity(layer, rows, type) + layer.experts);
}

void run_step(const PlacedLayer& placed, const MissPath* misses, const ExpertCall& call,
              const Workspace& workspace, bool decode, Stream stream) {
  // Small tasks are quicker. Where routes seldom meet, reading an expert twice through L2 costs less.
  const int routes = call.rows * placed.layer.routing.top_k, experts = placed.layer.experts;
  const int capacity = 8 * routes <= experts ? 1 : 2 * routes <= experts ? 2 : kFewRows;
  const int distinct = std::min(routes, experts), tasks = distinct + (routes - distinct) / capacity;
  route_step(placed, call, workspace, {misses ? misses->staging : nullptr, decode, capacity, tasks}, stream);
  const auto run = [&](Tasks wanted, Pending pending, Stream on) {
    project(placed, call, workspace, 0, tasks, capacity, pending, on, wanted);
  };
  if (!misses) {
    run(Tasks::all, Pending::anything, stream);
  } else if (properties().architecture >= 90) {
    serve_misses(placed, *misses, call, workspace, stream);
    run(Tasks::all, Pending::missed_experts, stream);
  } else {
    const auto run_hits = [&](Stream aside) { run(Tasks::hits, Pending::anything, aside); };
    misses->side->run(stream, run_hits, [&] {
      serve_misses(placed, *misses, call, workspace, stream);
      run(Tasks::misses, Pending::anything, stream);
    });
  }
  combine(placed.layer, call, workspace, stream);
}

void run_batch(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, Stream stream) {
  route_batch(placed, call, workspace, nullptr, stream);
  run_tasks(placed, call, workspace, 0, most_tasks(placed.layer, call.rows, call.type), stream);
  combine(placed.layer, call, workspace, stream);
}

void send_tasks(std::span<const Task> tasks, const Workspace& workspace, Stream stream) {
  const int words = tasks.size_bytes() / sizeof(uint64_t);
  launch(send_tasks_kernel, {dim3(ceil_div(words, kThreads)), dim3(kThreads)}, stream,
         reinterpret_cast<const uint64_t*>(tasks.data()), reinterpret_cast<uint64_t*>(workspace.tasks),
         words);
}

void run_tasks(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, int first,
               int count, Stream stream) {
  if (count == 0) return;
  const int capacity = task_capacity(placed.layer, call.rows, call.type);
  project(placed, call, workspace, first, count, capacity, Pending::anything, stream);
}

void combine(const ExpertLayer& layer, const ExpertCall& call, const Workspace& workspace, Stream stream) {
  const Grid grid = four_columns_a_thread(call.rows, layer.width());
  visit_float(call.type, [&]<class T>(T) {
    const auto from = [&]<class Outer>(Outer) {
      launch(combine_kernel<Outer, T>, grid, stream, workspace.weights,
             static_cast<const Outer*>(workspace.outer), static_cast<T*>(call.output), layer.width(),
             layer.routing.top_k);
    };
    workspace.outer_type == DType::f32 ? from(float{}) : from(T{});
  });
}

void list_lent_routes(std::span<const int> places, const Workspace& workspace, Stream stream) {
  launch(list_lent_kernel, thread_per_item(places.size()), stream, workspace, places.data(),
         int(places.size()));
}

void lend_routes(const ExpertLayer& layer, const ExpertCall& call, const Workspace& workspace, int count,
                 float* input, Stream stream) {
  launch(lend_kernel, four_columns_a_thread(count, layer.width()), stream, call, workspace, layer.width(),
         layer.routing.top_k, input);
}

void take_back_routes(const ExpertLayer& layer, const Workspace& workspace, int count, const float* outer,
                      Stream stream) {
  launch(take_back_kernel, four_columns_a_thread(count, layer.width()), stream, workspace, layer.width(),
         outer);
}

}  // namespace spillway::cuda
