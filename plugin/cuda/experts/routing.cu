// From router scores to tasks.
#include <cub/block/block_scan.cuh>

#include "cuda/experts/choice.cuh"
#include "cuda/experts/stages.h"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

// The CPU takes the first `share` of an expert's bytes, in the order gate and up, then down, by 16 rows.
// It can only start on down with all of the inner row in hand.
__device__ int2 cpu_rows(const PlacedLayer& placed, float share) {
  const float down = 1 - placed.layout.offsets[kDown][kCodes] / float(placed.layout.bytes);
  const auto part = [](float fraction, int rows) {
    return __float2int_rn(__saturatef(fraction) * (rows / 16)) * 16;
  };
  return {part(share / (1 - down), placed.layer.inner()), part(1 - (1 - share) / down, placed.layer.width())};
}

// A warp asks L2 for one row.
__device__ void prefetch_scores(const ExpertCall& call, int first, int count) {
  const int bytes = call.score_type == DType::f32 ? 4 : 2, at = threadIdx.x % kWarp * 32;
  if (at < count) prefetch(static_cast<const uint8_t*>(call.scores) + (first + at) * bytes);
  if (at < count && call.choice_bias) prefetch(call.choice_bias + at);
}

constexpr int kMostRowWarps = 16, kMostRouteWarps = 8;

// What the threads that route a step share.
template <int kKeys>
struct StepTables {
  int slot[kKeys * kWarp];  // by expert; negative where it is not resident
  Controls controls;
  int distinct, misses, unreachable, hit_tasks, missed_tasks;

  // By route. The router `asked` for an expert, and the shortcuts made that the `chosen` one.
  int16_t asked[kMaxRoutes];
  alignas(8) int16_t chosen[kMaxRoutes];
  int16_t place[kMaxRoutes];    // among the routes sorted by expert
  int16_t earlier[kMaxRoutes];  // how many routes before it go to the same expert

  // By expert, set by the first route to it.
  int16_t count[kKeys * kWarp], miss[kKeys * kWarp], first_task[kKeys * kWarp];
};

// One warp looks up what is resident, and starts the step's record.
template <int kKeys>
__device__ void open_step(const PlacedLayer& placed, int routes, bool decode, StepTables<kKeys>& tables) {
  const int lane = threadIdx.x % kWarp;
  DeviceJournal& journal = *placed.device_journal;
  const Controls controls = journal.controls;
  const uint64_t next = journal.current.sequence + 1;
#pragma unroll
  for (int first = 0; first < kKeys * kWarp; first += kWarp) {
    const int expert = min(first + lane, placed.layer.experts - 1);
    tables.slot[first + lane] = placed.slot_of_expert ? placed.slot_of_expert[expert] : expert;
  }
  __syncwarp();
  if (lane == 0) {
    tables.controls = controls;
    tables.distinct = tables.misses = tables.unreachable = tables.hit_tasks = tables.missed_tasks = 0;
  }
  if (lane < 2) {
    Record& record = lane ? *placed.record : journal.current;
    record.sequence = next, record.layer = placed.index, record.routes = routes, record.decode = decode;
    record.via_mailbox = controls.via_mailbox;
  }
}

// Sorts a route by counting. The first route to an expert also claims its tasks and, if it is absent, a place
// for its weights. Hits have the first tasks and misses the last, so that no hit queues behind a waiting
// miss.
template <int kKeys>
__device__ void sort_route(const PlacedLayer& placed, StepShape shape, int route, int routes,
                           StepTables<kKeys>& tables) {
  const int expert = tables.chosen[route];
  int lower = 0, count = 0, earlier = 0;
  if (routes == placed.layer.routing.top_k && !placed.shortcuts.any()) {  // one row's experts are distinct
    lower = route, count = 1;
  } else {
#pragma unroll 2
    for (int first = 0; first < routes; first += 4) {
      const auto others = load_vector<4>(tables.chosen + first);
      for (int i = 0; i < 4; ++i) {
        const bool exists = first + i < routes, same = exists && others.at[i] == expert;
        lower += exists && others.at[i] < expert;
        count += same;
        earlier += same && first + i < route;
      }
    }
  }
  tables.place[route] = shape.capacity == 1 ? route : lower + earlier;  // a task of one route needs no list
  tables.earlier[route] = earlier;
  if (earlier > 0 || expert == kNoExpert) return;

  const int tasks = shape.capacity == 1 ? count : ceil_div(count, shape.capacity);
  atomicAdd(&tables.distinct, 1);
  tables.count[expert] = count;
  if (tables.slot[expert] >= 0) {
    tables.miss[expert] = Record::kHit;
    tables.first_task[expert] = atomicAdd(&tables.hit_tasks, tasks);
  } else {
    const int miss = atomicAdd(&tables.misses, 1);
    if (tables.slot[expert] == kUnreachable) atomicAdd(&tables.unreachable, 1);
    placed.device_journal->missed_expert[miss] = expert;
    tables.miss[expert] = miss;
    tables.first_task[expert] = shape.tasks - tasks - atomicAdd(&tables.missed_tasks, tasks);
  }
}

// The CPU's rows of each reachable miss. Unreachable ones use up its share first.
template <int kKeys>
__device__ int2 shared_rows(const PlacedLayer& placed, const StepTables<kKeys>& tables) {
  const int reachable = tables.misses - tables.unreachable;
  if (reachable == 0) return {};
  const float taken = tables.unreachable * tables.controls.whole_cost;
  return cpu_rows(placed, (tables.controls.cpu_share * (reachable + taken) - taken) / reachable);
}

// The tasks of an expert are neighbours, so that they run together and share its weights through L2.
template <int kKeys>
__device__ void write_route(const PlacedLayer& placed, const Workspace& workspace, StepShape shape, int route,
                            const StepTables<kKeys>& tables) {
  const int expert = tables.chosen[route], place = tables.place[route], earlier = tables.earlier[route];
  const int miss = expert == kNoExpert ? Record::kDropped : tables.miss[expert];
  const int task = earlier == 0 ? 0 : earlier / shape.capacity;  // among its expert's
  const bool unreachable = miss >= 0 && tables.slot[expert] == kUnreachable;
  const int2 shared = shared_rows(placed, tables);
  if (expert != kNoExpert && task * shape.capacity == earlier) {
    const int own = min(shape.capacity, tables.count[expert] - earlier);
    // Not a choice between two whole tasks: nvcc 13.0 gives the members that one omits the other's values.
    const bool missed = miss != Record::kHit;
    const uint8_t* const slot = missed ? shape.staging + miss * placed.layout.bytes
                                       : placed.slots + tables.slot[expert] * placed.layout.bytes;
    const bool whole = unreachable && !tables.controls.via_mailbox;
    const int cpu_inner = whole ? placed.layer.inner() : missed ? shared.x : 0;
    const int cpu_outer = whole ? placed.layer.width() : missed ? shared.y : 0;
    workspace.tasks[tables.first_task[expert] + task] = {slot,      expert,    place, own,
                                                         cpu_inner, cpu_outer, missed};
  }
  if (route >= tables.hit_tasks && route < shape.tasks - tables.missed_tasks) workspace.tasks[route] = {};
  workspace.sorted_routes[place] = route;
  const auto write = [&](Record& record) {
    record.expert[route] = tables.asked[route];
    record.miss[route] = miss;
    if (miss >= 0) record.is_unreachable[route] = unreachable;
    if (route > 0) return;
    record.distinct = tables.distinct, record.misses = tables.misses, record.unreachable = tables.unreachable;
    record.cpu_inner = shared.x, record.cpu_outer = shared.y;
  };
  write(placed.device_journal->current);
  write(*placed.record);
}

// One block. Its first warps take rows, and the others take routes:
//
//     row warps      rank the experts  |  weigh the routes
//     route warps    open the step     |  sort the routes, then write their tasks and the record
template <int kKeys>
__global__ void __launch_bounds__((kMostRowWarps + kMostRouteWarps) * kWarp)
    route_step_kernel(const __grid_constant__ PlacedLayer placed, const __grid_constant__ ExpertCall call,
                      const __grid_constant__ Workspace workspace, const StepShape shape) {
  __shared__ StepTables<kKeys> tables;
  const ExpertLayer& layer = placed.layer;
  const int top_k = layer.routing.top_k, routes = call.rows * top_k;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row_warps = min(call.rows, kMostRowWarps);
  const bool has_shortcuts = placed.shortcuts.any();  // which depend on the weights, and on what is resident

  if (warp < row_warps) prefetch_scores(call, warp * layer.experts, layer.experts);
  await_previous();
  if (warp == row_warps) open_step(placed, routes, shape.decode, tables);
  if (has_shortcuts) __syncthreads();
#pragma unroll 1
  for (int first = 0; first < call.rows; first += row_warps) {
    const int row = first + warp, route = row * top_k + lane;
    const bool has_row = warp < row_warps && row < call.rows;
    Chooser<kKeys> chooser;
    Choice choice{};
    if (has_row) {
      choice = chooser.rank(layer, call, row);
      if (lane < top_k) tables.asked[route] = choice.expert;
      if (has_shortcuts)
        choice = chooser.take_shortcuts(placed, chooser.weigh(layer, call, row, choice), tables.slot);
      if (lane < top_k) tables.chosen[route] = choice.expert;
    }
    __syncthreads();
    if (has_row && !has_shortcuts) choice = chooser.weigh(layer, call, row, choice);
    if (has_row && lane < top_k) workspace.weights[route] = choice.value;
  }

  const int threads = blockDim.x - row_warps * kWarp,
            own = warp < row_warps ? routes : threadIdx.x - row_warps * kWarp;
#pragma unroll 1
  for (int route = own; route < routes; route += threads) sort_route(placed, shape, route, routes, tables);
  threads == kWarp ? __syncwarp() : __syncthreads();
#pragma unroll 1
  for (int route = own; route < routes; route += threads)
    write_route(placed, workspace, shape, route, tables);
}

constexpr int kRowsABlock = 4;

template <int kKeys>
__global__ void choose_kernel(const __grid_constant__ ExpertLayer layer, const ExpertCall call,
                              const Workspace workspace) {
  await_previous();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row = blockIdx.x * kRowsABlock + warp;
  if (row >= call.rows) return;
  const Choice choice = Chooser<kKeys>().choose(layer, call, row);
  const int route = row * layer.routing.top_k + lane;
  if (lane < layer.routing.top_k)
    workspace.chosen[route] = choice.expert, workspace.weights[route] = choice.value;
}

// A block calls `body` with each route of [begin, end) and its expert. A thread waits for several loads at
// once.
template <class Body>
__device__ void each_route(const Workspace& workspace, int begin, int end, Body body) {
  constexpr int kBatch = 8;
  for (int first = begin + threadIdx.x; first < end; first += kBatch * kMaxExperts) {
    int chosen[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) chosen[i] = workspace.chosen[min(first + i * kMaxExperts, end - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kMaxExperts < end) body(first + i * kMaxExperts, chosen[i]);
    }
  }
}

constexpr int kRoutesABlock = 2048;

// A block has a thread an expert. It counts all routes, which is quick, and then puts its own in their
// places. The order within an expert varies, and changes no route's result. The first block also writes the
// record and, without `counts_for_host`, the tasks of a resident layer.
__global__ void __launch_bounds__(kMaxExperts)
    sort_kernel(const __grid_constant__ PlacedLayer placed, const Workspace workspace, int routes,
                int capacity, int task_slots, int* counts_for_host) {
  using Scan = cub::BlockScan<int, kMaxExperts, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int earlier[kMaxExperts], others[kMaxExperts], next[kMaxExperts];
  const int expert = threadIdx.x, begin = blockIdx.x * kRoutesABlock,
            end = min(begin + kRoutesABlock, routes);
  earlier[expert] = others[expert] = 0;
  await_previous();
  __syncthreads();
  each_route(workspace, 0, routes, [&](int route, int chosen) {
    atomicAdd(route < begin ? &earlier[chosen] : &others[chosen], 1);
  });
  __syncthreads();

  const int count = earlier[expert] + others[expert];
  int first, task;
  Scan(scan).ExclusiveSum(count, first);
  next[expert] = first + earlier[expert];
  const int distinct = __syncthreads_count(count > 0);
  each_route(workspace, begin, end,
             [&](int route, int chosen) { workspace.sorted_routes[atomicAdd(&next[chosen], 1)] = route; });
  if (blockIdx.x > 0) return;

  for (int slot = threadIdx.x; slot < task_slots; slot += blockDim.x) workspace.tasks[slot] = {};
  Scan(scan).ExclusiveSum(ceil_div(count, capacity), task);
  __syncthreads();
  if (counts_for_host) {
    if (expert < placed.layer.experts) counts_for_host[expert] = count;
  } else {
    for (int done = 0; done < count; done += capacity) {
      workspace.tasks[task++] = {placed.slots + expert * placed.layout.bytes, expert, first + done,
                                 min(capacity, count - done)};
    }
  }
  if (threadIdx.x == 0) {
    const uint64_t sequence = ++placed.device_journal->current.sequence;
    Record& record = *placed.record;
    record.sequence = sequence, record.layer = placed.index, record.routes = routes,
    record.distinct = distinct;
    record.misses = 0, record.decode = false;
  }
}

}  // namespace

void route_step(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace,
                StepShape shape, Stream stream) {
  const int route_warps = std::min(ceil_div(call.rows * placed.layer.routing.top_k, kWarp), kMostRouteWarps);
  const Grid grid{dim3(1), dim3((std::min(call.rows, kMostRowWarps) + route_warps) * kWarp)};
  visit_chooser(placed.layer, [&]<int kKeys>() {
    launch(route_step_kernel<kKeys>, grid, stream, placed, call, workspace, shape);
  });
}

void route_batch(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, int* counts,
                 Stream stream) {
  const ExpertLayer& layer = placed.layer;
  visit_chooser(layer, [&]<int kKeys>() {
    launch(choose_kernel<kKeys>, {dim3(ceil_div(call.rows, kRowsABlock)), dim3(kRowsABlock * kWarp)}, stream,
           layer, call, workspace);
  });
  const int routes = call.rows * layer.routing.top_k;
  launch(sort_kernel, {dim3(ceil_div(routes, kRoutesABlock)), dim3(kMaxExperts)}, stream, placed, workspace,
         routes, task_capacity(layer, call.rows, call.type), most_tasks(layer, call.rows, call.type), counts);
}

}  // namespace spillway::cuda
