// The product for up to 8 routes a task, bound by memory.
//
// A block owns 16 weight rows, and its warps share them by panels of 256 columns. The Tensor Cores serve as
// one dot product a lane: columns 2t and 2t + 1 of the activation operand hold two routes for lane t's group
// and zeros for the other lanes', so each lane gets its own group's sums back and can scale them in FP32.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/product/tile.cuh"

namespace spillway::cuda {

inline constexpr int kPanelGroups = 8;
inline constexpr int kFewRowsWarps = 8;

// Quantized panels pass through shared memory, where lanes can pick at unaligned blocks cheaply.
template <class F>
struct Panel {
  static constexpr bool kStaged = F::kCodeBits > 0;
  static constexpr int kRowBytes = kPanelGroups * kGroup / F::kElements * F::kBytes;
  // A row keeps its offset within 16 bytes. An odd number of chunks spreads the rows over the banks.
  static constexpr int kChunks = ceil_div(kRowBytes + 16 - std::gcd(F::kBytes, 16), 16);
  static constexpr int kPitch = (kChunks | 1) * 16;
  static constexpr int kBytes = kStaged ? kWarpRows * kPitch : 0;

  __device__ static int skew(const uint8_t* from) {
    return F::kBytes % 16 == 0 ? 0 : reinterpret_cast<uintptr_t>(from) % 16;
  }

  // Starts copying one row's part of a panel; two lanes share a row.
  __device__ static void fetch(const uint8_t* row, int row_bytes, int panel, uint8_t* to, int part) {
    const uint8_t* from = row + panel * kRowBytes;
    const int bytes = min(kRowBytes, row_bytes - panel * kRowBytes) + skew(from);
    from -= skew(from);
#pragma unroll
    for (int i = 0; i < kChunks; i += 2) {
      const int at = (i + part) * 16;
      if (at < bytes) copy_async(to + at, from + at, min(16, bytes - at));
    }
  }
};

// Codes as exact values of T, each raised by kBias: a byte permutation puts them under a fixed exponent.
template <class T, int kBits>
struct ExactCodes {
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  static constexpr float kBias = kHalf ? 1024 : kBits < 8 ? 128 : -128;
  static constexpr uint32_t kOnes = kHalf ? 0x3c003c00 : 0x3f803f80;

  __device__ static uint32_t word(const CodeGroup& group, int i) {
    const uint32_t pair = __byte_perm(group.codes[i / 2], kHalf ? 0x64 : 0x43, i % 2 ? 0x4342 : 0x4140);
    if constexpr (kHalf || kBits < 8) return pair;
    // bfloat16 has room for seven bits, so the eighth chooses between subtracting 128 and 256.
    const uint32_t low = pair & 0xff7fff7f, minus = (pair & 0x00800080) ^ 0xc380c380;
    uint32_t sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(low), "r"(kOnes), "r"(minus));
    return sum;
  }
};

// One lane's sums: for each pair of routes, the upper row against both and then the lower row against both.
template <class T>
struct LaneSums {
  static constexpr int kPairs = kFewRows / 2;

  float sums[kPairs][4] = {};
  const T* input;
  const int* input_rows;  // of the task's routes
  int count, columns;

  // Chunk `chunk` of 16 bytes of `group`, in the lanes that feed the pair's columns for that group.
  __device__ uint4 activations(int pair, int group, int chunk) const {
    const int lane = threadIdx.x % kWarp, route = 2 * pair + lane / 4 % 2;
    if (lane / 8 != lane % 4 || route >= count || group * kGroup >= columns) return {};
    return reinterpret_cast<const uint4*>(input + int64_t{input_rows[route]} * columns +
                                          group * kGroup)[chunk];
  }

  template <int kBits>
  __device__ void add_exact(const CodeGroup& upper, const CodeGroup& lower, int group) {
    using Codes = ExactCodes<T, kBits>;
    const auto upper_word = [&](int i) { return Codes::word(upper, i); };
    const auto lower_word = [&](int i) { return Codes::word(lower, i); };
    const auto one = [](int) { return Codes::kOnes; };
    const Operands ones(0, one, one);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Operands codes[2] = {{8 * half, upper_word, lower_word}, {8 * half + 4, upper_word, lower_word}};
      const float scale[2] = {upper.scale[half], lower.scale[half]};
      const float offset[2] = {upper.offset[half] - Codes::kBias * scale[0],
                               lower.offset[half] - Codes::kBias * scale[1]};
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (pair > 0 && 2 * pair >= count) break;
        float products[4] = {}, totals[4] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 x = activations(pair, group, 2 * half + i);
          codes[i].accumulate<T>(products, x);
          ones.accumulate<T>(totals, x);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[pair][i] += scale[i / 2] * products[i] + offset[i / 2] * totals[i];
      }
    }
  }

  template <class Group>
  __device__ void add_rounded(const Group& upper, const Group& lower, int group) {
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const Operands weights = rounded_operands<T>(upper, lower, 4 * chunk);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (pair > 0 && 2 * pair >= count) break;
        weights.accumulate<T>(sums[pair], activations(pair, group, chunk));
      }
    }
  }

  // float32 activations would lose bits in a Tensor Core.
  template <class Group>
  __device__ void add_float(const Group& upper, const Group& lower, int group) {
    if (group * kGroup >= columns) return;
#pragma unroll
    for (int i = 0; i < kGroup; i += 4) {
#pragma unroll
      for (int route = 0; route < kFewRows; ++route) {
        if (route >= count) break;
        const auto x = *reinterpret_cast<const float4*>(input + int64_t{input_rows[route]} * columns +
                                                        group * kGroup + i);
        const auto dot = [&](const Group& w) {
          return w[i] * x.x + w[i + 1] * x.y + w[i + 2] * x.z + w[i + 3] * x.w;
        };
        sums[route / 2][route % 2] += dot(upper);
        sums[route / 2][route % 2 + 2] += dot(lower);
      }
    }
  }
};

// Shared memory: for each warp, `stages` panels.
template <class F, class T>
__global__ void __launch_bounds__(kFewRowsWarps* kWarp, F::kCodeBits ? 3 : 2)
    few_rows_kernel(const __grid_constant__ Product p, int stages) {
  using P = Panel<F>;
  extern __shared__ __align__(16) uint8_t panels[];
  __shared__ float partial[kFewRowsWarps][kFewRows][kWarpRows];
  __shared__ int routes[kFewRows], input_rows[kFewRows];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int first_row = blockIdx.x * outputs_per_warp(p);

  // Weights that are in place start to load, and hits even finish, while the previous kernel runs.
  if (p.pending == Product::Pending::anything) await_previous();
  const Tile tile(p, kFewRows);
  const bool idle = tile.count == 0 || first_row < tile.cpu_rows;
  if (tile.missed && !idle) await_previous();

  if (!idle) {
    const int groups = p.bank.columns / kGroup, row_bytes = p.bank.columns / F::kElements * F::kBytes;
    const int panel_count = ceil_div(groups, kPanelGroups);
    uint8_t* const buffers = panels + warp * stages * P::kBytes;
    const uint8_t* const fetched_row = tile.row(p, first_row, lane / 2);
    const auto fetch = [&](int panel, int stage) {
      if constexpr (P::kStaged) {
        uint8_t* to = buffers + stage * P::kBytes + lane / 2 * P::kPitch;
        if (panel < panel_count) P::fetch(fetched_row, row_bytes, panel, to, lane % 2);
        commit_copies();
      }
    };
    fetch(warp, 0);
    fetch(warp + warps, 1);
    if (threadIdx.x < tile.count) {
      routes[threadIdx.x] = tile.route(p, threadIdx.x);
      input_rows[threadIdx.x] = routes[threadIdx.x] / p.routes_per_row;
    }
    if (p.pending == Product::Pending::input) await_previous();
    __syncthreads();

    const uint8_t* const rows[2] = {tile.row(p, first_row, lane / 4), tile.row(p, first_row, lane / 4 + 8)};
    LaneSums<T> mine{{}, static_cast<const T*>(p.input), input_rows, tile.count, p.bank.columns};
    for (int panel = warp, stage = 0; panel < panel_count; panel += warps, stage ^= 1) {
      const uint8_t* at[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        at[i] = rows[i] + panel * P::kRowBytes;
        if constexpr (P::kStaged)
          at[i] = buffers + stage * P::kBytes + (lane / 4 + 8 * i) * P::kPitch + P::skew(at[i]);
      }
      await_copies<1>();
      __syncwarp();
      const int first = panel * kPanelGroups, last = min(kPanelGroups, groups - first) - 1;
#pragma unroll 1
      for (int step = 0; step <= last; step += 4) {
        const int group = first + step + lane % 4, readable = min(step + lane % 4, last);
        const auto upper = F::unpack(at[0], readable), lower = F::unpack(at[1], readable);
        if constexpr (std::is_same_v<T, float>) {
          mine.add_float(upper, lower, group);
        } else if constexpr (F::kCodeBits == 0) {
          mine.add_rounded(upper, lower, group);
        } else if (p.round_weights) {
          mine.add_rounded(upper, lower, group);
        } else {
          mine.template add_exact<F::kCodeBits>(upper, lower, group);
        }
      }
      __syncwarp();
      fetch(panel + 2 * warps, stage);
    }

#pragma unroll
    for (int route = 0; route < kFewRows; ++route) {
      if (route >= tile.count) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float sum = mine.sums[route / 2][route % 2 + 2 * i];
        sum += __shfl_xor_sync(kAllLanes, sum, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (lane % 4 == 0) partial[warp][route][lane / 4 + 8 * i] = sum;
      }
    }
    __syncthreads();
    write_outputs<T>(p, tile, routes, first_row, outputs_per_warp(p), [&](int route, int column) {
      float sum = 0;
      for (int i = 0; i < warps; ++i) sum += partial[i][route][column];
      return sum;
    });
  }
  // The next kernel takes the end of this one to mean that the previous one has ended too.
  if (blockIdx.x == 0 && blockIdx.y == 0) await_previous();
}

template <class F, class T>
void multiply_few_rows(const Product& p, Stream stream) {
  const dim3 blocks(ceil_div(p.bank.rows, outputs_per_warp(p)),
                    p.tasks ? p.task_count : ceil_div(p.rows, kFewRows));
  // As many warps as the GPU holds at once.
  const int panels = ceil_div(p.bank.columns, kPanelGroups * kGroup);
  const int64_t rivals = int64_t{blocks.x} * p.usual_task_count;
  const int most = std::clamp<int64_t>(properties().multiprocessors * 24 / rivals, 2, kFewRowsWarps);
  const int rounds = ceil_div(panels, most), warps = ceil_div(panels, rounds), stages = std::min(rounds, 2);
  launch(few_rows_kernel<F, T>, {blocks, dim3(warps * kWarp), warps * stages * Panel<F>::kBytes}, stream, p,
         stages);
}

}  // namespace spillway::cuda
