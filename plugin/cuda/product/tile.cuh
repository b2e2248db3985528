// What the product kernels share: a block's rows and routes, weights as Tensor Core operands, the
// epilogue.
//
// A warp owns 16 rows of weights. Lane 4g + t decodes whole groups of rows g and g + 8, so a group's scales
// are decoded once. Activations are read in the same order, which leaves the sum unchanged.
#pragma once

#include <numeric>

#include "base/variants.h"
#include "cuda/mma.cuh"
#include "cuda/product/product.h"

namespace spillway::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWarpgroups = true;
#else
inline constexpr bool kHasWarpgroups = false;
#endif

inline constexpr int kWarpRows = 16;

// Tells the compiler that all lanes hold one value, which it can then keep out of their registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// A pair puts 8 rows of gate in the warp's upper half and the same 8 of up in its lower half.
SPILLWAY_SHARED int outputs_per_warp(const Product& p) {
  return p.epilogue == Product::Epilogue::pair ? kWarpRows / 2 : kWarpRows;
}

// One of a warp's 16 weight rows.
template <class F>
struct WeightRow {
  const Bank& bank;
  const uintptr_t* places;
  uintptr_t slot;
  int index;

  __device__ const uint8_t* part(Part which) const {
    return reinterpret_cast<const uint8_t*>(slot + places[which]);
  }
  __device__ const uint8_t* codes() const { return part(kCodes) + bank.row_offset<F>(index); }

  // Gives a group of the row its scales, where they are apart from the codes.
  template <class Group>
  __device__ Group scaled(const Group& weights, int group) const {
    return bank.scaled<F>(weights, part(kScales), part(kZeros), index, group);
  }

  __device__ auto group(int number) const { return scaled(unpack_in_place<F>(codes(), number), number); }

  // Asks for the scales of a group, or of the row's last.
  __device__ void prefetch_scales(int group) const {
    if constexpr (kIsPlanar<F>) {
      const Scaling& rule = bank.scaling;
      if (rule.type == DType::undefined) return;
      const int64_t at = bank.scale_index(index, min(2 * group, rule.halves - 1) >> rule.block_shift);
      const int shift = is_half(rule.type) ? 1 : rule.type == DType::f32 ? 2 : 0;
      asm volatile("prefetch.global.L1 [%0];" ::"l"(part(kScales) + (at << shift)));
    }
  }
};

// A task as one block sees it.
struct Tile {
  uintptr_t slot;
  int expert, first, count, cpu_rows;
  bool missed;

  __device__ Tile(const Product& p, int capacity) {
    if (p.tasks) {
      const Task& task = p.tasks[blockIdx.y];
      slot = reinterpret_cast<uintptr_t>(task.slot);
      expert = task.expert, first = task.first, count = uniform(task.count), missed = uniform(task.missed);
      cpu_rows = uniform(p.projection == kDown ? task.cpu_outer : task.cpu_inner);
    } else {
      slot = 0;
      expert = cpu_rows = 0, first = blockIdx.y * capacity, count = min(capacity, p.rows - first),
      missed = false;
    }
  }

  __device__ int route(const Product& p, int i) const {
    return p.tasks ? p.sorted_routes[first + i] : first + i;
  }

  // Row `i` of the 16 of the warp whose outputs start at `first_row`. Rows past the end repeat the last.
  template <class F>
  __device__ WeightRow<F> row(const Product& p, int first_row, int i) const {
    const bool is_up = p.epilogue == Product::Epilogue::pair && i >= 8;
    const int index = min(first_row + (is_up ? i - 8 : i), p.bank.rows - 1);
    return {is_up ? p.up : p.bank, is_up ? p.up_places : p.places, slot, index};
  }
};

// A panel is a whole number of any format's blocks. It takes two steps: lane t decodes group 2t, then 2t + 1.
inline constexpr int kPanelGroups = 8, kPanel = kPanelGroups * kGroup;

SPILLWAY_SHARED int panel_count(const Product& p) { return ceil_div(unsigned(p.bank.columns), kPanel); }

// Panels of weight rows in shared memory, where lanes can pick at unaligned blocks cheaply. They are copied
// by chunks of 16 bytes, and keep their offset within one, the skew.
template <class F>
struct Panels {
  static constexpr int kAlignment = std::gcd(F::kCodeBits ? F::kBytes : kGroup * F::kBytes, 16);
  static constexpr int kBytes = kPanel / F::kElements * F::kBytes;  // of one row
  // Whether a row can end within a panel or a chunk.
  static constexpr bool kRagged = kAlignment < 16 || F::kElements < kPanel;

  static constexpr int chunks(int panels) { return ceil_div(panels * kBytes + 16 - kAlignment, 16); }
  // An odd number of chunks spreads the rows over the banks.
  static constexpr int pitch(int panels) { return (chunks(panels) | 1) * 16; }

  __device__ static int row_bytes(const Product& p) {
    return unsigned(p.bank.columns) / F::kElements * F::kBytes;
  }
  __device__ static int skew(const uint8_t* at) {
    return kAlignment == 16 ? 0 : reinterpret_cast<uintptr_t>(at) % 16;
  }
  __device__ static int group(int step) { return threadIdx.x % 4 * 2 + step; }
  __device__ static auto unpack(const uint8_t* panel, int step) { return F::unpack(panel, group(step)); }
};

template <class T>
inline constexpr DType kTypeOf = std::is_same_v<T, float>    ? DType::f32
                                 : std::is_same_v<T, __half> ? DType::f16
                                                             : DType::bf16;

// Word `i` of a group's weights once they are rounded to T.
template <class F, class T, class Group>
__device__ __forceinline__ uint32_t rounded_word(const Group& group, int i) {
  if constexpr (std::is_same_v<T, float>) {
    uint32_t word;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(group[i]));
    return word;
  } else if constexpr (std::is_same_v<Group, FloatGroup<kTypeOf<T>>>) {
    return group.words[i];
  } else if constexpr (F::kCodeBits > 0 && F::kCodeBits < 8) {
    // A byte permutation makes 128 + code, which leaves one instruction a weight.
    const float scale = group.scale[i / 8], offset = fmaf(-128, scale, group.offset[i / 8]);
    const auto weight = [&](int byte) {
      return fmaf(__uint_as_float(__byte_perm(group.codes[i / 2], 0x43, 0x4055 + (byte << 8))), scale,
                  offset);
    };
    return pack<T>(weight(i % 2 * 2), weight(i % 2 * 2 + 1));
  } else {
    return pack<T>(group[2 * i], group[2 * i + 1]);
  }
}

// A weight beyond float16's range makes a sum infinite that need not be. Such sums are computed again.
template <class F, class T>
inline constexpr bool kWeightsCanOverflow = std::is_same_v<T, __half> && !std::is_same_v<F, blocks::F16>;

template <class T, class F>
__device__ __forceinline__ float unrounded_sum(const Product& p, const WeightRow<F>& row, int route) {
  const T* x = static_cast<const T*>(p.input) + int64_t{route / p.routes_per_row} * p.bank.columns;
  float sum = 0;
#pragma unroll 1
  for (int group = 0; group < p.bank.columns / kGroup && isfinite(sum); ++group, x += kGroup) {
    const auto weights = row.group(group);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) sum = fmaf(weights[i], float(x[i]), sum);
  }
  return sum;
}

// The operands of two mma instructions, which cover 16 bytes of each lane's activations.
struct Operands {
  uint32_t a[2][4];

  template <class Upper, class Lower>
  __device__ Operands(int first_word, Upper upper, Lower lower) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i / 2][i % 2 * 2] = upper(first_word + i);
      a[i / 2][i % 2 * 2 + 1] = lower(first_word + i);
    }
  }

  template <class T>
  __device__ void accumulate(float (&sums)[4], uint4 x) const {
    mma<T>(sums, a[0], x.x, x.y);
    mma<T>(sums, a[1], x.z, x.w);
  }
};

template <class F, class T, class Group>
__device__ __forceinline__ Operands rounded_operands(const Group& upper, const Group& lower, int first_word) {
  return Operands(
      first_word, [&](int i) { return rounded_word<F, T>(upper, i); },
      [&](int i) { return rounded_word<F, T>(lower, i); });
}

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Several {
  T at[kCount];
};

template <int kCount>
using Floats = Several<float, kCount>;

// Writes the outputs of `warps` warps' rows for the block's routes, kWidth neighbours a thread. `sum(i, row)`
// gives the products of the i-th route with the block's weight rows from `row` on, which number 16 a warp.
template <class T, int kWidth, class Sum>
__device__ __forceinline__ void write_outputs(const Product& p, const Tile& tile, const int* routes,
                                              int first_row, int warps, Sum sum) {
  using enum Product::Epilogue;
  const bool paired = p.epilogue == pair;
  const int shift = __ffs(warps * kWarpRows / kWidth) - 1 - paired;  // of the threads that share a route
  const int local = (threadIdx.x & ((1 << shift) - 1)) * kWidth, row = first_row + local;
  const int source = paired ? local / 8 * kWarpRows + local % 8 : local;
  if (row >= p.bank.rows) return;
  const float factor = p.bank.factor_of(tile.expert), up_factor = paired ? p.up.factor_of(tile.expert) : 1;
  float bias[kWidth], up_bias[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    bias[j] = p.bank.bias_of(tile.expert, min(row + j, p.bank.rows - 1));
    up_bias[j] = paired ? p.up.bias_of(tile.expert, min(row + j, p.bank.rows - 1)) : 0;
  }
  const auto store = [&]<class Out>(Out* to, const Floats<kWidth>& values) {
    Several<Out, kWidth> out;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) out.at[j] = Out(values.at[j]);
    if (kWidth == 1 || (row + kWidth <= p.bank.rows && reinterpret_cast<uintptr_t>(to) % sizeof out == 0)) {
      *reinterpret_cast<decltype(out)*>(to) = out;
    } else {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        if (row + j < p.bank.rows) to[j] = out.at[j];
      }
    }
  };

#pragma unroll 1
  for (int i = threadIdx.x >> shift; i < tile.count; i += blockDim.x >> shift) {
    const int64_t at = int64_t{routes[i]} * p.bank.rows + row;
    Floats<kWidth> y = sum(i, source);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) y.at[j] = fmaf(y.at[j], factor, bias[j]);
    if (paired || p.epilogue == gate_stored) {
      const Floats<kWidth> up = paired ? sum(i, source + 8) : Floats<kWidth>{};
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const bool stored = !paired && row + j < p.bank.rows;
        y.at[j] = p.activation(y.at[j], stored ? p.stored_up[at + j] : fmaf(up.at[j], up_factor, up_bias[j]));
      }
    } else if (p.epilogue == activate && p.activation.kind != Activation::Kind::identity) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) y.at[j] = p.activation(float(T(y.at[j])));
    }
    p.epilogue == raw ? store(static_cast<float*>(p.output) + at, y)
                      : store(static_cast<T*>(p.output) + at, y);
  }
}

// The sums of many routes leave through shared memory, to be written by rows.
template <int kWarps>
struct SumTable {
  static constexpr int kRows = kWarps * kWarpRows, kPitch = kRows + 4;

  static constexpr int bytes(int routes) { return routes * kPitch * sizeof(float); }

  // `sums` are a warp's results of `mma` for each 8 routes. `memory` may be in use until all warps are here.
  template <class F, class T, int kEighths>
  __device__ static void write(const Product& p, const Tile& tile, const int* routes, int first_row,
                               const float (&sums)[kEighths][4], void* memory) {
    const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp * kWarpRows + lane / 4;
    float* const table = static_cast<float*>(memory);
    bool overflowed = false;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < 8 * kEighths; first += 8) {
      if (first >= tile.count) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int place = first + lane % 4 * 2 + i % 2;
        table[place * kPitch + row + i / 2 * 8] = sums[first / 8][i];
        overflowed |= !isfinite(sums[first / 8][i]) & (place < tile.count);
      }
    }
    if constexpr (!kWeightsCanOverflow<F, T>) {
      __syncthreads();
    } else if (__syncthreads_or(overflowed)) {
#pragma unroll 1
      for (int at = threadIdx.x; at < tile.count * kRows; at += blockDim.x) {
        float& sum = table[at / kRows * kPitch + at % kRows];
        const int warp_row = first_row + at % kRows / kWarpRows * outputs_per_warp(p);
        if (!isfinite(sum))
          sum = unrounded_sum<T>(p, tile.row<F>(p, warp_row, at % kWarpRows), routes[at / kRows]);
      }
      __syncthreads();
    }
    write_outputs<T, 4>(p, tile, routes, first_row, kWarps, [&](int i, int from) {
      return *reinterpret_cast<const Floats<4>*>(table + i * kPitch + from);
    });
  }
};

}  // namespace spillway::cuda
