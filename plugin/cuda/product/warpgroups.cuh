// The product for many routes a task with Hopper's warpgroup instructions, for the half types.
//
// A block takes 128 weight rows in steps of 64 columns. While the Tensor Cores multiply one step from shared
// memory, each lane decodes one group of the next.
#pragma once

#include <algorithm>

#include "cuda/product/operands.cuh"
#include "cuda/product/outputs.cuh"
#include "cuda/product/panels.cuh"
#include "cuda/runtime/warpgroup_mma.cuh"

namespace spillway::cuda {

inline constexpr int kTileRows = kTileWarps * kWarpRows;
inline constexpr int kStep = 2 * kGroup, kPanelSteps = kPanel / kStep;

// A warp's 16 weight rows, of which lanes i and i + 16 decode row i. Quantized ones pass through shared
// memory, a panel at a time.
template <class F>
class WarpWeights {
 public:
  using P = Panels<F>;
  static constexpr bool kStaged = F::kCodeBits > 0;
  static constexpr int kPitch = P::pitch(1), kSharedBytes = kStaged ? kWarpRows * kPitch : 0;

  __device__ WarpWeights(const Product& p, const Tile& tile, int first_row, uint8_t* staged)
      : p_(p), row_(tile.row<F>(p, first_row, lane_ % kWarpRows)), staged_(staged) {
    prefetch_scales(p, row_, lane_ / kWarpRows, 2);
  }

  // Starts copying a panel, as one batch. Four lanes copy a row.
  __device__ void fetch(int panel, bool exists) const {
    const int offset = panel * P::kBytes, left = exists ? P::row_bytes(p_) - offset : -16;
    if constexpr (kStaged) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int index = lane_ / 4 + 8 * i, mine = lane_ % 4 * 16;
        const auto* row = reinterpret_cast<const uint8_t*>(
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(row_.codes), index));
        const int start = mine - P::skew(low_bits(row), panel), wanted = min(left, P::kBytes) - start;
        const uint8_t* const from = row + place_in_row<F>(offset + start);
#pragma unroll
        for (int at = 0; at < P::chunks(1) * 16; at += 64)
          copy_async_if(at < wanted, staged_ + index * kPitch + mine + at, from + at * kBundle<F>);
      }
    }
    commit_copies();
  }

  // Once the panel's copies are done.
  __device__ void begin(int panel) const {
    __syncwarp();
    if (kStaged && P::is_ragged(p_, panel)) P::clear_tail(p_, panel, mine(panel), lane_ / kWarpRows, 2);
  }

  __device__ void load_scales(int panel, int step) {
    stored_.load(p_.bank.scaling, row(), group(panel, step));
  }

  // It asks for the next step's scales.
  __device__ auto unpack(int panel, int step) {
    const auto scales = stored_.convert(p_.bank.scaling, row(), group(panel, step));
    load_scales(panel, step + 1);
    if constexpr (kStaged) {
      return scales.complete(0, F::unpack(mine(panel), group(0, step)(0)));
    } else {
      using Group = decltype(F::unpack(nullptr, 0));
      const int index = group(panel, step)(0);
      return scales.complete(0, index * kGroup < p_.bank.columns ? F::unpack(row_.codes, index) : Group{});
    }
  }

 private:
  __device__ auto row() const {
    return [this](int) { return row_; };
  }
  __device__ auto group(int panel, int step) const {
    return [=, this](int) { return int(panel * kPanelGroups + 2 * step + lane_ / kWarpRows); };
  }
  __device__ uint8_t* mine(int panel) const {
    return staged_ + lane_ % kWarpRows * kPitch + P::skew(low_bits(row_.codes), panel);
  }

  const Product& p_;
  const unsigned lane_ = kept(threadIdx.x % kWarp) % kWarp;
  const WeightRow<F> row_;
  uint8_t* const staged_;
  StoredScales<F, 1> stored_;
};

// Shared memory holds a ring of activations, one of decoded weights, and then each warp's packed weights.
// Two blocks of 128 routes share a multiprocessor and cover each other's waits. A block of 256 is alone, and
// keeps one more step in flight. Two blocks of the widest formats have room for one step of decoded weights.
template <class F, class T, int kRoutes>
struct Steps {
  using Table = SumTable<F, T, kTileWarps>;
  static constexpr int kBlocks = 256 / kRoutes, kInFlight = 2 - kBlocks;
  static constexpr int kInputStages = 3 + kInFlight, kInputBytes = kRoutes * kSwizzledRowBytes;
  static constexpr int kWeightStages = kBlocks == 1 || WarpWeights<F>::kPitch <= 240 ? 2 : 1,
                       kWeightBytes = kTileRows * kSwizzledRowBytes;
  static constexpr int kDecodedAt = kInputStages * kInputBytes,
                       kPackedAt = kDecodedAt + kWeightStages * kWeightBytes;
  static constexpr int kSharedBytes =
      kSwizzleAlignment +
      std::max(kPackedAt + kTileWarps * WarpWeights<F>::kSharedBytes, Table::bytes(kRoutes));
};

// Adds the panels [first, end) to `sums`.
template <class F, class T, int kRoutes>
__device__ __forceinline__ void multiply_panels(const Product& p, int count, WarpWeights<F>& weights,
                                                const unsigned* input_rows, int first, int end,
                                                uint8_t* memory, float (&sums)[kRoutes / 8][4]) {
  using S = Steps<F, T, kRoutes>;
  constexpr int kPass = kTileWarps * kWarp / 8, kPasses = kRoutes / kPass;  // eight threads copy a route
  const int place = threadIdx.x / 8, chunk = threadIdx.x % 8, warp = uniform(threadIdx.x / kWarp);
  const T* inputs[kPasses];  // this and `left` are from the current panel on
  int left = p.bank.columns - first * kPanel - chunk * 8;
#pragma unroll
  for (int i = 0; i < kPasses; ++i)
    inputs[i] = static_cast<const T*>(p.input) +
                uint64_t{input_rows[place + i * kPass]} * unsigned(p.input_pitch) + (p.bank.columns - left);
  const unsigned input_at = kept(swizzled(place, chunk));
  const unsigned decoded_at =
      kept(swizzled(warp * kWarpRows + threadIdx.x % kWarpRows, threadIdx.x / kWarpRows % 2 * 4));
  const auto fetch_inputs = [&](int step, int stage) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      copy_async_if(i * kPass < count, memory + stage + input_at + i * kPass * kSwizzledRowBytes,
                    inputs[i] + step * kStep, step * kStep < left ? 16 : 0);
    }
    commit_copies();
  };

  const uint32_t chunks = shared_address(memory) / 16 % (1 << 14),
                 my_rows = chunks + (S::kDecodedAt + warp / 4 * 64 * kSwizzledRowBytes) / 16;
  unsigned stage = 0;  // in bytes
  fetch_inputs(0, stage);
#pragma unroll 1
  for (int panel = first; panel < end; ++panel) {
    await_copies<1>();
    weights.begin(panel);
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      const auto group = weights.unpack(panel, step);
      const unsigned next = stage == (S::kInputStages - 1) * S::kInputBytes ? 0 : stage + S::kInputBytes;
      if (step == kPanelSteps - 1) {
        __syncwarp();
        weights.fetch(panel + 1, panel + 1 < end);
      }
      fetch_inputs(step + 1, next);
      Vector<uint32_t> words[4];
#pragma unroll
      for (int i = 0; i < kGroup / 2; ++i) words[i / 4].at[i % 4] = rounded_word<F, T>(group, i);

      uint8_t* const decoded = memory + S::kDecodedAt + step % S::kWeightStages * S::kWeightBytes;
      await_warpgroup_mma<S::kWeightStages - 1>();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_vector(reinterpret_cast<uint32_t*>(decoded + (decoded_at ^ 16 * i)), words[i]);
      step == kPanelSteps - 1 ? await_copies<2>() : await_copies<1>();
      show_to_warpgroup_mma();
      await_warpgroup_mma<S::kInFlight>();
      __syncthreads();
      const uint32_t a = my_rows + step % S::kWeightStages * (S::kWeightBytes / 16), b = chunks + stage / 16;
      if (kRoutes > 128 || count > 96) {
        warpgroup_mma<T, kRoutes>(sums, a, b);
      } else if (count > 64) {
        warpgroup_mma<T, 96>(sums, a, b);
      } else if (count > 32) {
        warpgroup_mma<T, 64>(sums, a, b);
      } else {
        warpgroup_mma<T, 32>(sums, a, b);
      }
      stage = next;
    }
    left -= kPanel;
    for (const T*& input : inputs) input += kPanel;
  }
  await_copies<0>();
  finish_warpgroup_mma(sums);
}

// The blocks of a cluster divide the panels.
template <class F, class T, int kRoutes>
__global__ void __launch_bounds__(kTileWarps* kWarp, Steps<F, T, kRoutes>::kBlocks)
    warpgroups_kernel(const __grid_constant__ Product p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using S = Steps<F, T, kRoutes>;
  __shared__ int routes[kRoutes];
  __shared__ unsigned input_rows[kRoutes];
  uint8_t* const memory = shared_memory<kSwizzleAlignment>();
  const int warp = uniform(threadIdx.x / kWarp), first_row = blockIdx.x * kTileWarps * outputs_per_warp(p);
  const int first = panel_count(p) * blockIdx.z / gridDim.z,
            end = panel_count(p) * (blockIdx.z + 1) / gridDim.z;

  if (p.pending != Product::Pending::input) await_previous();
  const Tile tile(p, kRoutes);
  if (tile.count == 0) return await_previous();
  const int route = tile.route(p, min(threadIdx.x, tile.count - 1));
  WarpWeights<F> weights(p, tile, first_row + warp * outputs_per_warp(p),
                         memory + S::kPackedAt + warp * WarpWeights<F>::kSharedBytes);
  weights.fetch(first, true);
  weights.load_scales(first, 0);
  if (threadIdx.x < kRoutes)
    routes[threadIdx.x] = route, input_rows[threadIdx.x] = unsigned(route) / p.routes_per_row;
  __syncthreads();
  await_previous();

  float sums[kRoutes / 8][4] = {};
  multiply_panels<F, T, kRoutes>(p, tile.count, weights, input_rows, first, end, memory, sums);
  typename S::Table table(p, tile, routes, first_row, memory);
  table.store(sums);
  if (kRoutes == 128 && gridDim.z > 1) table.add_across_cluster();
  table.write();
#endif
}

}  // namespace spillway::cuda
