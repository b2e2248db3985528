// The product for many routes a task with Hopper's warpgroup instructions, for the half types.
//
// Decoded weights are the operand in registers. Activations are the one in shared memory, where they are put
// in the weights' order: each 16 bytes hold the same word of the step's four groups.
#pragma once

#include <algorithm>

#include "cuda/product/barrier.cuh"
#include "cuda/product/tile.cuh"

namespace spillway::cuda {

// Starts c[64, n] += a[64, 16] * b[16, n] across four warps, each laid out as n / 8 of `mma` side by side.
// Column j of `b` is 32 bytes at 16 * address + 128 * j, with its chunks' numbers xor j % 8.
template <class T, int n>
__device__ __forceinline__ void warpgroup_mma(float (*c)[4], const uint32_t (&a)[4], uint32_t address) {
  const uint64_t descriptor = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | address;
#define SPILLWAY_4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SPILLWAY_16(i) SPILLWAY_4(i), SPILLWAY_4(i + 1), SPILLWAY_4(i + 2), SPILLWAY_4(i + 3)
#define SPILLWAY_WGMMA(shape, type, more)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type                           \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "            \
               "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31" more \
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"                                           \
               : SPILLWAY_16(0), SPILLWAY_16(4), SPILLWAY_16(8), SPILLWAY_16(12)                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))
#define SPILLWAY_REST                                                                \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
  constexpr bool kHalf = std::is_same_v<T, __half>;
  if constexpr (n == 64 && kHalf) SPILLWAY_WGMMA("m64n64k16", "f16", "");
  if constexpr (n == 64 && !kHalf) SPILLWAY_WGMMA("m64n64k16", "bf16", "");
  if constexpr (n == 128 && kHalf) SPILLWAY_WGMMA("m64n128k16", "f16", SPILLWAY_REST);
  if constexpr (n == 128 && !kHalf) SPILLWAY_WGMMA("m64n128k16", "bf16", SPILLWAY_REST);
#undef SPILLWAY_REST
#undef SPILLWAY_WGMMA
#undef SPILLWAY_16
#undef SPILLWAY_4
}

// A warp's 16 weight rows. Quantized ones pass through shared memory, a panel at a time.
template <class F>
struct WarpWeights {
  using P = Panels<F>;
  static constexpr int kPitch = P::pitch(1), kSharedBytes = F::kCodeBits ? kWarpRows * kPitch : 0;

  WeightRow<F> weights[2];  // lane 4g + t copies and decodes rows g and g + 8
  uint8_t* staged;          // row g
  const uint8_t* rows[2] = {weights[0].codes(), weights[1].codes()};

  // Zeros follow the end of a row.
  __device__ void fetch(const Product& p, int panel) const {
    if constexpr (F::kCodeBits > 0) {
      constexpr int kReach = P::chunks(1) * 16;
      const int mine = threadIdx.x % 4 * 16, left = P::row_bytes(p) - panel * P::kBytes;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int start = mine - P::skew(rows[i] + panel * P::kBytes);
        const auto from = [&](int at) { return rows[i] + place_in_row<F>(panel * P::kBytes + start + at); };
        uint8_t* const to = staged + 8 * i * kPitch + mine;
        if (left >= kReach || !P::kRagged) {
#pragma unroll
          for (int at = 0; at < kReach; at += 64) {
            if (at + 64 <= P::kBytes || start + at < P::kBytes) copy_async(to + at, from(at));
          }
        } else {
#pragma unroll 1
          for (int at = 0; start + at < P::kBytes; at += 64)
            copy_async(to + at, from(at), max(0, min(16, left - start - at)));
        }
      }
    }
    for (const WeightRow<F>& row : weights) row.prefetch_scales(panel * kPanelGroups + P::group(0));
    commit_copies();
  }

  __device__ auto unpack(const Product& p, int i, int panel, int step) const {
    const uint8_t* const from = rows[i] + panel * P::kBytes;
    const int group = panel * kPanelGroups + P::group(step);
    if constexpr (F::kCodeBits > 0) {
      return weights[i].scaled(P::unpack(staged + 8 * i * kPitch + P::skew(from), step), group);
    } else {
      return group * kGroup < p.bank.columns ? weights[i].scaled(P::unpack(from, step), group)
                                             : decltype(P::unpack(from, step)){};
    }
  }
};

// The block's activations, on their way through registers into a ring of steps. Four threads move a route,
// thread t chunk t of each group. A stage is two planes [route, 128 bytes], for the chunks' two halves.
struct InputRing {
  static constexpr int kRoutes = many_rows(DType::f16), kStages = 4;
  static constexpr int kPlaneBytes = kRoutes * 128, kStageBytes = 2 * kPlaneBytes;

  const uint4* input;
  bool moves;  // spare places hold anything
  uint4 x[4];

  // Past the end this repeats the last group, which meets weights of zero.
  __device__ void load(const Product& p, unsigned step) {
    const unsigned first = step / 2 * kPanelGroups + step % 2, last = unsigned(p.bank.columns) / kGroup - 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = __ldcg(input + 4 * min(first + 2 * i, last));
  }

  __device__ void store(uint8_t* memory, unsigned step, Barrier& stored) const {
    if (moves) {
      const int place = threadIdx.x / 4, even = threadIdx.x % 4 * 2 ^ place % 8, odd = even ^ 1;
      uint4* const to = reinterpret_cast<uint4*>(memory + step % kStages * kStageBytes) + place * 8;
      to[even] = {x[0].x, x[1].x, x[2].x, x[3].x};
      to[odd] = {x[0].y, x[1].y, x[2].y, x[3].y};
      to[kPlaneBytes / 16 + even] = {x[0].z, x[1].z, x[2].z, x[3].z};
      to[kPlaneBytes / 16 + odd] = {x[0].w, x[1].w, x[2].w, x[3].w};
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // shows the stores to the Tensor Cores
    __syncwarp();
    if (threadIdx.x % kWarp == 0) stored.arrive();
  }

  // For `warpgroup_mma`.
  __device__ static uint32_t address(const uint8_t* memory, unsigned step, int chunk, int half) {
    return shared_address(memory) / 16 + step % kStages * (kStageBytes / 16) +
           (half * kPlaneBytes + chunk * 32) / 16;
  }
};

inline constexpr int kWarpgroupsWarps = 4 * InputRing::kRoutes / kWarp;

// Multiplies by the first kRoutes places of the ring.
template <int kRoutes, class F, class T>
__device__ __forceinline__ void multiply_steps(const Product& p, const WarpWeights<F>& weights,
                                               InputRing& inputs, uint8_t* memory, Barrier& stored,
                                               float (*sums)[4]) {
  const unsigned steps = 2 * panel_count(p);
#pragma unroll 1
  for (unsigned step = 0; step < steps; ++step) {
    const unsigned panel = step / 2, odd = step % 2;
    // Every warp has now begun the step before, so none reads the stage that comes next.
    stored.wait(odd);
    inputs.store(memory, step + 1, stored);
    if (!odd) {
      await_copies<0>();
      __syncwarp();
    }
    const auto upper = weights.unpack(p, 0, panel, odd), lower = weights.unpack(p, 1, panel, odd);
    if (odd && step + 1 < steps) {
      __syncwarp();
      weights.fetch(p, panel + 1);
    }
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      if (chunk == 3) inputs.load(p, step + 2);  // once decoding has freed the registers
      const Operands operands = rounded_operands<F, T>(upper, lower, 4 * chunk);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int half = 0; half < 2; ++half)
        warpgroup_mma<T, kRoutes>(sums, operands.a[half], InputRing::address(memory, step, chunk, half));
      // They read `operands` until they end, and the compiler reuses those registers without waiting.
      asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
    }
  }
}

// Shared memory holds the ring, and then each warp's weights.
template <class F, class T>
__device__ __forceinline__ void multiply_by_warpgroups(const Product& p) {
  using Weights = WarpWeights<F>;
  extern __shared__ __align__(1024) uint8_t ring[];
  __shared__ int routes[InputRing::kRoutes];
  __shared__ Barrier stored;
  const int warp = uniform(threadIdx.x / kWarp), g = threadIdx.x % kWarp / 4, place = threadIdx.x / 4;
  const int first_row = blockIdx.x * kWarpgroupsWarps * outputs_per_warp(p);

  if (threadIdx.x == 0) stored.prepare(kWarpgroupsWarps);
  __syncthreads();
  await_previous();
  const Tile tile(p, InputRing::kRoutes);
  if (tile.count == 0) return;
  const int route = tile.route(p, min(place, tile.count - 1)),
            warp_row = first_row + warp * outputs_per_warp(p);
  const Weights weights{{tile.row<F>(p, warp_row, g), tile.row<F>(p, warp_row, g + 8)},
                        ring + InputRing::kStages * InputRing::kStageBytes + warp * Weights::kSharedBytes +
                            g * Weights::kPitch};
  weights.fetch(p, 0);
  const T* const input = static_cast<const T*>(p.input) + int64_t{route / p.routes_per_row} * p.bank.columns;
  InputRing inputs{reinterpret_cast<const uint4*>(input) + threadIdx.x % 4, place < tile.count};
  inputs.load(p, 0);
  if (threadIdx.x % 4 == 0) routes[place] = route;
  InputRing first = inputs;
  inputs.load(p, 1);
  first.store(ring, 0, stored);

  float sums[InputRing::kRoutes / 8][4] = {};
  if (tile.count > 64) {
    multiply_steps<128, F, T>(p, weights, inputs, ring, stored, sums);
  } else {
    multiply_steps<64, F, T>(p, weights, inputs, ring, stored, sums);
  }
  SumTable<kWarpgroupsWarps>::write<F, T>(p, tile, routes, first_row, sums, ring);
}

template <class F, class T>
__global__ void __launch_bounds__(kHasWarpgroups ? kWarpgroupsWarps * kWarp : kWarp, 1)
    warpgroups_kernel(const __grid_constant__ Product p) {
  if constexpr (kHasWarpgroups) multiply_by_warpgroups<F, T>(p);
}

// Returns false where the kernel was compiled without the instructions, as its bound on threads tells.
template <class F, class T>
bool multiply_with_warpgroups(const Product& p, Stream stream) {
  constexpr int kWarps = kWarpgroupsWarps;
  constexpr int kSharedBytes =
      std::max(InputRing::kStages * InputRing::kStageBytes + kWarps * WarpWeights<F>::kSharedBytes,
               SumTable<kWarps>::bytes(InputRing::kRoutes));
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, warpgroups_kernel<F, T>), "loading a kernel");
  if (attributes.maxThreadsPerBlock < kWarps * kWarp) return false;
  const dim3 blocks(ceil_div(p.bank.rows, kWarps * outputs_per_warp(p)),
                    p.tasks ? p.task_count : ceil_div(p.rows, InputRing::kRoutes));
  note_variant("warpgroups");
  launch(warpgroups_kernel<F, T>, {blocks, dim3(kWarps * kWarp), kSharedBytes}, stream, p);
  return true;
}

}  // namespace spillway::cuda
