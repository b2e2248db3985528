// From router scores to tasks.
#include "cuda/experts/stages.h"
#include "cuda/launch.cuh"

namespace spillway::cuda {
namespace {

// Unsigned keys that order as the scores do, with NaN last. 0 is left to mark an expert as taken.
__device__ uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // the sum turns -0 into 0
  return isnan(score) ? 1 : bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ float score_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

struct Choice {
  int expert;
  float value;
};

// A warp takes the expert with the highest key, and gives its score. A lane touches only every 32nd key.
// The expert is -1 if none is left.
__device__ Choice take_best(uint32_t* keys, int experts) {
  const int lane = threadIdx.x % kWarp;
  uint32_t best = 0, best_expert = 0;
#pragma unroll 4
  for (int e = lane; e < experts; e += kWarp) {
    if (keys[e] > best) best = keys[e], best_expert = e;
  }
  const uint32_t top = __reduce_max_sync(kAllLanes, best);
  const uint32_t winner = __reduce_min_sync(kAllLanes, best == top ? best_expert : ~0u);
  if (winner % kWarp == lane) keys[winner] = 0;
  return {top ? static_cast<int>(winner) : -1, score_of(top)};
}

// A warp routes one row, with a key an expert in shared memory. Lane i < top_k gets the expert and the weight
// of the row's i-th route.
__device__ Choice choose(const ExpertLayer& layer, const ExpertCall& call, int row, uint32_t* keys) {
  const Routing& routing = layer.routing;
  const int lane = threadIdx.x % kWarp;
  const int64_t first = int64_t{row} * layer.experts;
#pragma unroll 4
  for (int e = lane; e < layer.experts; e += kWarp) {
    keys[e] = key_of(load_float(call.scores, call.score_type, first + e));
  }
  Choice mine{};
  for (int rank = 0; rank < routing.top_k; ++rank) {
    const Choice best = take_best(keys, layer.experts);
    if (lane == rank) mine = best;
  }
  const auto [expert, score] = mine;

  const float highest = __shfl_sync(kAllLanes, score, 0);
  float weight = 0;
  if (lane < routing.top_k) {
    weight = call.mixing ? load_float(call.mixing, call.score_type, first + expert) : expf(score - highest);
  }
  float total = warp_sum(weight);
  if (routing.normalize) {
    total += routing.epsilon;
    weight = total == 0 ? 0 : weight / total;
  } else if (!call.mixing) {
    float rest = 0;
    for (int e = lane; e < layer.experts; e += kWarp) rest += keys[e] ? expf(score_of(keys[e]) - highest) : 0;
    weight /= total + warp_sum(rest);
  }
  return {expert, weight * routing.scale};
}

constexpr int kNoExpert = kMaxExperts;  // of a dropped route; it sorts last

// A warp applies the shortcuts to the routes that `choose` gave it.
__device__ Choice take_shortcuts(const PlacedLayer& placed, Choice route, const int* slots, uint32_t* keys) {
  const Shortcuts& rule = placed.shortcuts;
  const int lane = threadIdx.x % kWarp, experts = placed.layer.experts;
  for (int e = lane; e < experts; e += kWarp) keys[e] = slots[e] < 0 ? 0 : keys[e];
  const bool wants_other = lane < placed.layer.routing.top_k && lane >= rule.substitution_rank &&
                           rule.substitution_weight > 0 && route.value < rule.substitution_weight &&
                           slots[route.expert] < 0;
  for (unsigned lanes = __ballot_sync(kAllLanes, wants_other); lanes != 0; lanes &= lanes - 1) {
    const int other = take_best(keys, experts).expert;
    if (other >= 0 && lane == __ffs(lanes) - 1) route.expert = other;
  }
  const bool weak = lane > 0 && rule.pruning_weight > 0 && route.value < rule.pruning_weight;
  return weak && (rule.prune_resident || slots[route.expert] < 0) ? Choice{kNoExpert, 0} : route;
}

// The CPU takes the first `share` of an expert's bytes, in the order gate and up, then down, by 16 rows.
// It can only start on down with all of the inner row in hand.
__device__ int2 cpu_rows(const PlacedLayer& placed, float share) {
  const float down = 1 - placed.layout.offsets[kDown][kCodes] / float(placed.layout.bytes);
  const auto part = [](float fraction, int rows) {
    return __float2int_rn(__saturatef(fraction) * (rows / 16)) * 16;
  };
  return {part(share / (1 - down), placed.layer.inner()), part(1 - (1 - share) / down, placed.layer.width())};
}

// One block, with a warp a row and one more; then a thread a route.
__global__ void __launch_bounds__((kFewRows + 1) * kWarp)
    route_step_kernel(const __grid_constant__ PlacedLayer placed, const ExpertCall call,
                      const Workspace workspace, const uint8_t* staging, bool decode) {
  extern __shared__ uint32_t keys[];  // [rows, experts], then the slot table
  __shared__ int asked[kMaxRoutes], chosen[kMaxRoutes], miss_of[kMaxRoutes], misses;
  const ExpertLayer& layer = placed.layer;
  const int top_k = layer.routing.top_k, routes = call.rows * top_k;
  const int route = threadIdx.x, row = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  int* const slots = reinterpret_cast<int*>(keys + call.rows * layer.experts);
  DeviceJournal& journal = *placed.device_journal;

  await_previous();
  const uint64_t sequence = journal.current.sequence + 1;
  const Controls controls = journal.controls;
  const bool has_route = row < call.rows && lane < top_k;
  Choice choice{};
  const auto publish = [&] {
    chosen[row * top_k + lane] = choice.expert, workspace.weights[row * top_k + lane] = choice.value;
  };
  if (row < call.rows) {
    choice = choose(layer, call, row, keys + row * layer.experts);
    if (has_route) asked[row * top_k + lane] = choice.expert, publish();
  } else {
    if (lane == 0) misses = 0;
#pragma unroll 4
    for (int e = lane; e < layer.experts; e += kWarp)
      slots[e] = placed.slot_of_expert ? placed.slot_of_expert[e] : e;
  }
  __syncthreads();
  if (placed.shortcuts.any()) {
    if (row < call.rows) choice = take_shortcuts(placed, choice, slots, keys + row * layer.experts);
    if (has_route) publish();
    __syncthreads();
  }

  // The first route to an expert leads: the task in its place takes all of that expert's routes.
  const int expert = route < routes ? chosen[route] : -1;
  int first = 0, count = 0, earlier = 0, leader = route;
  for (int other = routes - 1; other >= 0; --other) {
    first += chosen[other] < expert;
    if (chosen[other] == expert) ++count, earlier += other < route, leader = other;
  }
  const bool leads = route < routes && earlier == 0 && expert != kNoExpert;
  const int2 cpu = cpu_rows(placed, controls.cpu_share);
  Task task{};
  if (leads && slots[expert] >= 0) {
    miss_of[route] = Record::kHit;
    task = {placed.slots + slots[expert] * placed.layout.bytes, expert, first, count};
  } else if (leads) {
    const int miss = miss_of[route] = atomicAdd(&misses, 1);
    journal.missed_expert[miss] = expert;
    task = {staging + miss * placed.layout.bytes, expert, first, count, cpu.x, cpu.y, true};
  }
  const int distinct = __syncthreads_count(leads);
  if (route >= routes) return;

  workspace.tasks[route] = task;
  workspace.sorted_routes[first + earlier] = route;
  const auto write = [&](Record& record) {
    record.expert[route] = asked[route];
    record.miss[route] = expert == kNoExpert ? Record::kDropped : miss_of[leader];
    if (route > 0) return;
    record.sequence = sequence, record.layer = placed.index, record.routes = routes,
    record.distinct = distinct;
    record.misses = misses, record.cpu_inner = cpu.x, record.cpu_outer = cpu.y, record.decode = decode;
    record.via_mailbox = controls.via_mailbox;
  };
  write(journal.current);
  write(placed.journal->at(sequence));
}

constexpr int kRowsABlock = 4;

__global__ void choose_kernel(const __grid_constant__ ExpertLayer layer, const ExpertCall call,
                              const Workspace workspace) {
  extern __shared__ uint32_t keys[];
  await_previous();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row = blockIdx.x * kRowsABlock + warp;
  if (row >= call.rows) return;
  const Choice choice = choose(layer, call, row, keys + warp * layer.experts);
  const int route = row * layer.routing.top_k + lane;
  if (lane < layer.routing.top_k)
    workspace.chosen[route] = choice.expert, workspace.weights[route] = choice.value;
}

// One block, with a thread an expert. The order within an expert varies, and changes no route's result.
// Without `counts_for_host` it also makes the tasks of a resident layer.
__global__ void __launch_bounds__(kMaxExperts)
    sort_kernel(const __grid_constant__ PlacedLayer placed, const Workspace workspace, int routes,
                int capacity, int task_slots, int* counts_for_host) {
  __shared__ int counts[kMaxExperts], next[kMaxExperts];
  const int expert = threadIdx.x;
  counts[expert] = 0;
  await_previous();
  __syncthreads();
  for (int route = threadIdx.x; route < routes; route += blockDim.x)
    atomicAdd(&counts[workspace.chosen[route]], 1);
  for (int slot = threadIdx.x; slot < task_slots; slot += blockDim.x) workspace.tasks[slot] = {};
  __syncthreads();

  const int count = counts[expert];
  int first = 0, task = 0;
  for (int other = 0; other < expert && count > 0; ++other)
    first += counts[other], task += ceil_div(counts[other], capacity);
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
  for (int route = threadIdx.x; route < routes; route += blockDim.x) {
    workspace.sorted_routes[atomicAdd(&next[workspace.chosen[route]], 1)] = route;
  }
  if (threadIdx.x == 0) {
    const uint64_t sequence = ++placed.device_journal->current.sequence;
    Record& record = placed.journal->at(sequence);
    record.sequence = sequence, record.layer = placed.index, record.routes = routes,
    record.distinct = distinct;
    record.misses = 0, record.decode = false;
  }
}

}  // namespace

void route_step(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace,
                const uint8_t* staging, bool decode, Stream stream) {
  const int warps = call.rows + 1;
  launch(route_step_kernel, {dim3(1), dim3(warps * kWarp), warps * placed.layer.experts * 4}, stream, placed,
         call, workspace, staging, decode);
}

void route_batch(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, int* counts,
                 Stream stream) {
  const ExpertLayer& layer = placed.layer;
  launch(choose_kernel,
         {dim3(ceil_div(call.rows, kRowsABlock)), dim3(kRowsABlock * kWarp), kRowsABlock * layer.experts * 4},
         stream, layer, call, workspace);
  launch(sort_kernel, {dim3(1), dim3(kMaxExperts)}, stream, placed, workspace,
         call.rows * layer.routing.top_k, task_capacity(layer, call.rows, call.type),
         most_tasks(layer, call.rows, call.type), counts);
}

}  // namespace spillway::cuda
