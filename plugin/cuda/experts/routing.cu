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
}

// One block, with a warp a row and one that looks up what is resident; then a thread a route.
template <int kKeys>
__global__ void __launch_bounds__((kFewRows + 1) * kWarp)
    route_step_kernel(const __grid_constant__ PlacedLayer placed, const __grid_constant__ ExpertCall call,
                      const __grid_constant__ Workspace workspace, const uint8_t* staging, bool decode,
                      int capacity) {
  __shared__ int slots[kKeys * kWarp], asked[kMaxRoutes], chosen[kMaxRoutes], miss_of[kMaxRoutes], misses;
  __shared__ int2 cpu;
  const ExpertLayer& layer = placed.layer;
  const int top_k = layer.routing.top_k, routes = call.rows * top_k;
  const int route = threadIdx.x, row = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  DeviceJournal& journal = *placed.device_journal;

  if (row < call.rows) prefetch_scores(call, row * layer.experts, layer.experts);
  await_previous();
  Chooser<kKeys> chooser;
  Choice choice{};
  const auto publish = [&] {
    if (row < call.rows && lane < top_k)
      chosen[row * top_k + lane] = choice.expert, workspace.weights[row * top_k + lane] = choice.value;
  };
  if (row < call.rows) {
    choice = chooser.choose(layer, call, row);
    if (lane < top_k) asked[row * top_k + lane] = choice.expert;
    publish();
  } else {
    const Controls controls = journal.controls;
    const uint64_t next = journal.current.sequence + 1;
#pragma unroll
    for (int first = 0; first < kKeys * kWarp; first += kWarp) {
      const int expert = min(first + lane, layer.experts - 1);
      slots[first + lane] = placed.slot_of_expert ? placed.slot_of_expert[expert] : expert;
    }
    __syncwarp();
    const int2 rows = cpu_rows(placed, controls.cpu_share);
    if (lane == 0) misses = 0, cpu = rows;
    if (lane < 2) {
      Record& record = lane ? *placed.record : journal.current;
      record.sequence = next, record.layer = placed.index, record.routes = routes, record.decode = decode;
      record.cpu_inner = rows.x, record.cpu_outer = rows.y, record.via_mailbox = controls.via_mailbox;
    }
  }
  __syncthreads();
  if (placed.shortcuts.any()) {
    if (row < call.rows) choice = chooser.take_shortcuts(placed, choice, slots);
    publish();
    __syncthreads();
  }

  // The first route to an expert leads: it finds where the weights are.
  const int expert = route < routes ? chosen[route] : -1;
  int first = 0, count = 0, earlier = 0, leader = route;
  if (routes == top_k && !placed.shortcuts.any()) {  // one row's experts are distinct
    first = route, count = 1;
  } else {
#pragma unroll 4
    for (int other = routes - 1; other >= 0; --other) {
      first += chosen[other] < expert;
      if (chosen[other] == expert) ++count, earlier += other < route, leader = other;
    }
  }
  const bool leads = route < routes && earlier == 0 && expert != kNoExpert;
  if (leads && slots[expert] >= 0) {
    miss_of[route] = Record::kHit;
  } else if (leads) {
    journal.missed_expert[miss_of[route] = atomicAdd(&misses, 1)] = expert;
  }
  const int distinct = __syncthreads_count(leads);
  if (route >= routes) return;

  // The tasks of an expert are neighbours, so that they run together and share its weights through L2.
  const int place = first + earlier, miss = expert == kNoExpert ? Record::kDropped : miss_of[leader];
  Task task{};
  if (expert != kNoExpert && earlier % capacity == 0) {
    const int own = min(capacity, count - earlier);
    task = miss == Record::kHit
               ? Task{placed.slots + slots[expert] * placed.layout.bytes, expert, place, own}
               : Task{staging + miss * placed.layout.bytes, expert, place, own, cpu.x, cpu.y, true};
  }
  workspace.tasks[place] = task;
  workspace.sorted_routes[place] = route;
  const auto write = [&](Record& record) {
    record.expert[route] = asked[route];
    record.miss[route] = miss;
    if (route == 0) record.distinct = distinct, record.misses = misses;
  };
  write(journal.current);
  write(*placed.record);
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

// A block calls `body` with each route and its expert. A thread waits for several loads at once.
template <class Body>
__device__ void each_route(const Workspace& workspace, int routes, Body body) {
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < routes; first += kBatch * kMaxExperts) {
    int chosen[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) chosen[i] = workspace.chosen[min(first + i * kMaxExperts, routes - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kMaxExperts < routes) body(first + i * kMaxExperts, chosen[i]);
    }
  }
}

// One block, with a thread an expert. The order within an expert varies, and changes no route's result.
// Without `counts_for_host` it also makes the tasks of a resident layer.
__global__ void __launch_bounds__(kMaxExperts)
    sort_kernel(const __grid_constant__ PlacedLayer placed, const Workspace workspace, int routes,
                int capacity, int task_slots, int* counts_for_host) {
  using Scan = cub::BlockScan<int, kMaxExperts, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int counts[kMaxExperts], next[kMaxExperts];
  const int expert = threadIdx.x;
  counts[expert] = 0;
  await_previous();
  __syncthreads();
  each_route(workspace, routes, [&](int, int chosen) { atomicAdd(&counts[chosen], 1); });
  for (int slot = threadIdx.x; slot < task_slots; slot += blockDim.x) workspace.tasks[slot] = {};
  __syncthreads();

  const int count = counts[expert];
  int first, task;
  Scan(scan).ExclusiveSum(count, first);
  __syncthreads();
  Scan(scan).ExclusiveSum(ceil_div(count, capacity), task);
  next[expert] = first;
  if (counts_for_host) {
    if (expert < placed.layer.experts) counts_for_host[expert] = count;
  } else {
    for (int done = 0; done < count; done += capacity) {
      workspace.tasks[task++] = {placed.slots + expert * placed.layout.bytes, expert, first + done,
                                 min(capacity, count - done)};
    }
  }
  const int distinct = __syncthreads_count(count > 0);
  each_route(workspace, routes,
             [&](int route, int chosen) { workspace.sorted_routes[atomicAdd(&next[chosen], 1)] = route; });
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
                const uint8_t* staging, bool decode, int capacity, Stream stream) {
  visit_chooser(placed.layer, [&]<int kKeys>() {
    launch(route_step_kernel<kKeys>, {dim3(1), dim3((call.rows + 1) * kWarp)}, stream, placed, call,
           workspace, staging, decode, capacity);
  });
}

void route_batch(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, int* counts,
                 Stream stream) {
  const ExpertLayer& layer = placed.layer;
  visit_chooser(layer, [&]<int kKeys>() {
    launch(choose_kernel<kKeys>, {dim3(ceil_div(call.rows, kRowsABlock)), dim3(kRowsABlock * kWarp)}, stream,
           layer, call, workspace);
  });
  launch(sort_kernel, {dim3(1), dim3(kMaxExperts)}, stream, placed, workspace,
         call.rows * layer.routing.top_k, task_capacity(layer, call.rows, call.type),
         most_tasks(layer, call.rows, call.type), counts);
}

}  // namespace spillway::cuda
