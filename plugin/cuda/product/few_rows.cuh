// The product for up to 8 routes a task, bound by memory.
//
// A block owns 16 weight rows and takes them in rounds, in each of which every warp computes one panel.
// Rounds arrive through a ring of stages in shared memory.
#pragma once

#include <algorithm>

#include "cuda/product/barrier.cuh"
#include "cuda/product/lane_sums.cuh"

namespace spillway::cuda {

// A stage holds a round's span of each weight row, and then for each warp a panel of each route.
struct Ring {
  int warps;  // this alone sets the order of the sums
  int routes, rounds, stages;
  int weight_pitch, warp_input_bytes, stage_bytes;
};

__device__ __forceinline__ void await_oldest_of(int batches) {
  static_assert(kMostStages == 3);
  batches == 3 ? await_copies<2>() : batches == 2 ? await_copies<1>() : await_copies<0>();
}

// Like `copy_async` but through L1, for bytes that every block asks for.
__device__ __forceinline__ void copy_async_cached(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(bytes)
               : "memory");
}

// One thread's part in filling the ring. Zeros follow the end of a row, up to the end of its panel.
template <class F, class T, int kRoutes>
struct Feeder {
  using P = Panels<F>;

  const Product& p;
  const Ring& ring;
  Barrier* arrived;    // a stage's bulk copies
  const uint8_t* row;  // of the weights; neighbouring threads share one
  int place, part;     // of that row in a stage, and of this thread among them

  __device__ Feeder(const Product& p, const Ring& ring, Barrier* arrived, const Tile& tile, int first_row)
      : p(p), ring(ring), arrived(arrived) {
    const int index = threadIdx.x / (blockDim.x / kWarpRows);
    row = tile.row<F>(p, first_row, index).codes();
    place = index * ring.weight_pitch, part = threadIdx.x % (blockDim.x / kWarpRows);
  }

  __device__ void fetch_weights(int round, int stage, uint8_t* memory) const {
    const int first = round * ring.warps, skew = P::skew(row + first * P::kBytes);
    const int offset = first * P::kBytes - skew, left = P::row_bytes(p) - offset;
    const int wanted = min(ring.warps, panel_count(p) - first) * P::kBytes + skew;
    uint8_t* const to = memory + stage * ring.stage_bytes + place;
    [[maybe_unused]] int bulk = 0;
    if constexpr (kHasBulkCopies) {
      if (kBundle<F> == 1) bulk = min(wanted + 15, left) & ~15;
      if (part == 0) arrived[stage].arrive_with_copy(to, row + offset, bulk);
    }
    if constexpr (!kHasBulkCopies || P::kRagged) {
#pragma unroll 1
      for (int at = bulk + part * 16; at < wanted; at += blockDim.x)
        copy_async(to + at, row + place_in_row<F>(offset + at), max(0, min(16, left - at)));
    }
  }

  // A warp copies its own panel. Lane i gives the `input_row` of route i.
  __device__ void fetch_inputs(int panel, uint8_t* to, unsigned input_row, int count) const {
    constexpr int kChunk = 16 / sizeof(T);
    const unsigned columns = p.bank.columns;
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      if (i > 0 && i >= count) break;
      const T* const from =
          static_cast<const T*>(p.input) + uint64_t{__shfl_sync(kAllLanes, input_row, i)} * columns;
#pragma unroll
      for (int first = 0; first < kPanel; first += kWarp * kChunk) {
        const unsigned at = first + threadIdx.x % kWarp * kChunk, column = panel * kPanel + at;
        copy_async_cached(to + i * kInputPitch<T> + at * sizeof(T), from + column, column < columns ? 16 : 0);
      }
    }
  }
};

template <class F, class T, int kRoutes>
__device__ __forceinline__ void multiply_tile(const Product& p, const Ring& ring, Barrier* arrived,
                                              const Tile& tile, int first_row) {
  using P = Panels<F>;
  extern __shared__ __align__(128) uint8_t memory[];
  __shared__ int routes[kRoutes];
  const int lane = threadIdx.x % kWarp, warp = uniform(threadIdx.x / kWarp);
  const int route = tile.route(p, min(lane, tile.count - 1));
  const auto inputs_of = [&](int stage, int owner) {
    return memory + stage * ring.stage_bytes + kWarpRows * ring.weight_pitch + owner * ring.warp_input_bytes;
  };

  // While the previous kernel computes the input, all stages get their weights. Else they fill in turn.
  const bool waits = p.pending == Product::Pending::input;
  const int early = waits ? ring.stages : 1;
  const Feeder<F, T, kRoutes> feeder(p, ring, arrived, tile, first_row);
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) feeder.fetch_weights(stage, stage, memory);
  if (threadIdx.x < tile.count) routes[threadIdx.x] = route;
  const unsigned input_row = unsigned(route) / p.routes_per_row;
  const WeightRow<F> rows[2] = {tile.row<F>(p, first_row, lane / 4), tile.row<F>(p, first_row, lane / 4 + 8)};
  const auto prefetch_scales = [&](int round) {
    for (const WeightRow<F>& row : rows)
      row.prefetch_scales((round * ring.warps + warp) * kPanelGroups + P::group(0));
  };
#pragma unroll 1
  for (int stage = 0; stage < ring.stages; ++stage) prefetch_scales(stage);
  if (waits) await_previous();
#pragma unroll 1
  for (int stage = 0; stage < ring.stages; ++stage) {
    if (stage >= early) feeder.fetch_weights(stage, stage, memory);
    feeder.fetch_inputs(stage * ring.warps + warp, inputs_of(stage, warp), input_row, tile.count);
    commit_copies();
  }

  const int skews[2] = {P::skew(rows[0].codes()), P::skew(rows[1].codes())};
  // A lone route stands for both of its pair.
  const int input_pitch = kRoutes > 2 || ring.routes > 1 ? kInputPitch<T> : 0;
  LaneSums<F, T, kRoutes> mine;
#pragma unroll 1
  for (int round = 0, stage = 0, turn = 0; round < ring.rounds; ++round) {
    const int first_group = (round * ring.warps + warp) * kPanelGroups;
    await_oldest_of(ring.stages);
    if constexpr (kHasBulkCopies) arrived[stage].wait(turn);
    __syncthreads();
    const uint8_t* const weights = memory + stage * ring.stage_bytes + warp * P::kBytes;
    const auto unpack = [&](int i, int step) {
      const int skew = P::kAlignment == 16 ? 0 : (skews[i] + round * ring.warps * P::kBytes) & 15;
      return rows[i].scaled(P::unpack(weights + (lane / 4 + 8 * i) * ring.weight_pitch + skew, step),
                            first_group + P::group(step));
    };
    if (round * ring.warps + warp < panel_count(p))
      mine.add_panel(unpack, {inputs_of(stage, warp), input_pitch, tile.count}, p.round_weights);
    if (const int next = round + ring.stages; next < ring.rounds) {
      __syncthreads();
      feeder.fetch_weights(next, stage, memory);
      prefetch_scales(next);
      feeder.fetch_inputs(next * ring.warps + warp, inputs_of(stage, warp), input_row, tile.count);
    }
    commit_copies();
    if (++stage == ring.stages) stage = 0, ++turn;
  }

  // A warp leaves its sums in place of its activations.
  __syncwarp();
  mine.store(reinterpret_cast<float*>(inputs_of(0, warp)), tile.count);
  __syncthreads();
  if (warp * kWarp >= tile.count * kWarpRows) return;
  write_outputs<T, 1>(p, tile, routes, first_row, 1, [&](int i, int row) {
    float sum = 0;
#pragma unroll 4
    for (int w = 0; w < ring.warps; ++w)
      sum += reinterpret_cast<const float*>(inputs_of(0, w))[i * kWarpRows + row];
    if constexpr (kWeightsCanOverflow<F, T> && F::kCodeBits == 0) {
      if (!isfinite(sum)) sum = unrounded_sum<T>(p, tile.row<F>(p, first_row, row), routes[i]);
    }
    return Floats<1>{sum};
  });
}

// With 64 registers, two launches fit on the GPU side by side.
template <class F, class T, int kRoutes>
__global__ void __launch_bounds__(kMostWarps* kWarp, kRoutes == 2 && F::kCodeBits ? 2 : 1)
    few_rows_kernel(const __grid_constant__ Product p, const __grid_constant__ Ring ring) {
  __shared__ Barrier arrived[kMostStages];
  if constexpr (kHasBulkCopies) {
    if (threadIdx.x < kMostStages) arrived[threadIdx.x].prepare(kWarpRows);
    __syncthreads();
  }
  // Hits finish while the previous kernel waits for the misses.
  if (p.pending == Product::Pending::anything) await_previous();
  const Tile tile(p, kFewRows);
  const int first_row = blockIdx.x * outputs_per_warp(p);
  if (tile.count > 0 && first_row >= tile.cpu_rows) {
    if (tile.missed) await_previous();
    multiply_tile<F, T, kRoutes>(p, ring, arrived, tile, first_row);
  }
  // The next kernel takes the end of this one to mean that the previous one has ended too.
  if (blockIdx.x == 0 && blockIdx.y == 0) await_previous();
}

template <class F, class T>
Ring ring_of(const Product& p, int warps) {
  const int routes = std::min(p.rows, kFewRows);
  const int places = routes == 1 ? 1 : round_up(routes, 2);  // they are read in pairs
  Ring ring{.warps = warps,
            .routes = routes,
            .rounds = ceil_div(panel_count(p), warps),
            .weight_pitch = Panels<F>::pitch(warps),
            .warp_input_bytes = places * kInputPitch<T>};
  ring.stage_bytes = kWarpRows * ring.weight_pitch + warps * ring.warp_input_bytes;
  return ring;
}

// A launch aims at half of each multiprocessor, so that the next can load its weights meanwhile.
template <class F, class T>
Ring plan_ring(const Product& p, int64_t blocks) {
  const Properties& gpu = properties();
  const int rivals = std::clamp<int64_t>(ceil_div(blocks, gpu.multiprocessors), 1, kMostWarps / 4);
  const int room = gpu.shared_bytes / (p.warps ? 1 : rivals) - 1024;
  int warps = p.warps ? p.warps : kMostWarps / rivals;
  while (warps > 1 && ring_of<F, T>(p, warps).stage_bytes > room) --warps;
  Ring ring = ring_of<F, T>(p, ceil_div(panel_count(p), ring_of<F, T>(p, warps).rounds));
  const int fit = std::max(room / ring.stage_bytes, 1);
  ring.stages = std::min({p.stages ? p.stages : std::max(fit / 2, 2), fit, ring.rounds, kMostStages});
  return ring;
}

template <class F, class T>
void multiply_few_rows(const Product& p, Stream stream) {
  const dim3 blocks(ceil_div(p.bank.rows, outputs_per_warp(p)),
                    p.tasks ? p.task_count : ceil_div(p.rows, kFewRows));
  const Ring ring = plan_ring<F, T>(p, int64_t{blocks.x} * (p.tasks ? p.usual_task_count : blocks.y));
  auto kernel = few_rows_kernel<F, T, kFewRows>;
  if constexpr (sizeof(T) == 2) {
    if (ring.routes <= 2) kernel = few_rows_kernel<F, T, 2>;
  }
  note_variant("few_rows");
  launch(kernel, {blocks, dim3(ring.warps * kWarp), ring.stages * ring.stage_bytes}, stream, p, ring);
}

}  // namespace spillway::cuda
