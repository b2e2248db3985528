// The arithmetic of the product for few routes: a warp's 16 weight rows against one panel of columns.
//
// The Tensor Cores serve as one dot product a lane: columns 2t and 2t + 1 of the activation operand hold two
// routes for lane t's group and zeros for the other lanes', so each lane gets its own group's sums back and
// can scale them in FP32.
#pragma once

#include "cuda/product/tile.cuh"

namespace spillway::cuda {

// A byte permutation makes each code an exact value of T, (code + kBias) / kDivisor. In float16 that is a
// subnormal number: a bias would cancel more bits of the sums than that type's results can spare.
template <class T, int kBits>
struct ExactCodes {
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  static constexpr float kBias = kHalf ? 0 : kBits < 8 ? 128 : -128, kDivisor = kHalf ? 0x1p24f : 1;
  static constexpr uint32_t kOnes = kHalf ? 0x3c003c00 : 0x3f803f80;

  __device__ static uint32_t word(const CodeGroup& group, int i) {
    const uint32_t pair = __byte_perm(group.codes[i / 2], kHalf ? 0 : 0x43, i % 2 ? 0x4342 : 0x4140);
    if constexpr (kHalf || kBits < 8) return pair;
    // bfloat16 has room for seven bits, so the eighth chooses between subtracting 128 and 256.
    const uint32_t low = pair & 0xff7fff7f, minus = (pair & 0x00800080) ^ 0xc380c380;
    uint32_t sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(low), "r"(kOnes), "r"(minus));
    return sum;
  }
};

// The padding puts the two routes of a pair in different banks.
template <class T>
inline constexpr int kInputPitch = kPanel * sizeof(T) + 32;

// One panel of the activations of a task's routes, in shared memory.
struct PanelInputs {
  const uint8_t* first;
  int pitch, count;

  template <class Word>
  __device__ const Word* of(int route) const {
    return reinterpret_cast<const Word*>(first + route * pitch);
  }
};

// One lane's sums: for each pair of routes, the upper row against both and then the lower row against both.
template <class F, class T, int kRoutes>
struct LaneSums {
  static constexpr int kPairs = kRoutes / 2;

  float sums[kPairs][4] = {};
  uint4 x[2] = {};  // half a group of the activation operand; stays zero in the lanes that feed no column

  // `unpack(i, step)` gives the lane's group of its upper or lower row.
  template <class Unpack>
  __device__ void add_panel(Unpack unpack, const PanelInputs& inputs, bool round_weights) {
    if constexpr (F::kCodeBits > 0 && !std::is_same_v<T, float>) {
      if (!round_weights) return add_exact(unpack, inputs);
    }
#pragma unroll 1
    for (int step = 0; step < 2; ++step) {
      if constexpr (std::is_same_v<T, float>) {
        add_float(unpack(0, step), unpack(1, step), inputs, step);
      } else {
        add_rounded(unpack(0, step), unpack(1, step), inputs, step);
      }
    }
  }

  // Writes the warp's sums as [route, 16].
  __device__ void store(float* to, int count) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int route = 0; route < kRoutes; ++route) {
      if (route > 0 && route >= count) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float sum = sums[route / 2][route % 2 + 2 * i];
        sum += __shfl_xor_sync(kAllLanes, sum, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (lane % 4 == 0) to[route * kWarpRows + lane / 4 + 8 * i] = sum;
      }
    }
  }

 private:
  __device__ void load(const PanelInputs& inputs, int pair, int step, int half) {
    const int lane = threadIdx.x % kWarp;
    const uint4* from = inputs.of<uint4>(2 * pair + lane / 4 % 2) + lane % 4 * 8 + step * 4 + half * 2;
    if (lane / 8 == lane % 4) x[0] = from[0], x[1] = from[1];
  }

  template <class Unpack>
  __device__ void add_exact(Unpack unpack, const PanelInputs& inputs) {
    using Codes = ExactCodes<T, F::kCodeBits>;
    float offsets[2][4];  // of the upper and the lower row, by half and then step
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const CodeGroup groups[2] = {unpack(0, step), unpack(1, step)};
      const auto upper = [&](int i) { return Codes::word(groups[0], i); };
      const auto lower = [&](int i) { return Codes::word(groups[1], i); };
      const Operands codes[4] = {{0, upper, lower}, {4, upper, lower}, {8, upper, lower}, {12, upper, lower}};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = groups[i / 2].scale[i % 2], offset = groups[i / 2].offset[i % 2];
        offsets[i / 2][i % 2 * 2 + step] = Codes::kBias == 0 ? offset : fmaf(-Codes::kBias, scale, offset);
      }
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (pair > 0 && 2 * pair >= inputs.count) break;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          load(inputs, pair, step, half);
          float products[4] = {};
          codes[2 * half].accumulate<T>(products, x[0]);
          codes[2 * half + 1].accumulate<T>(products, x[1]);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            sums[pair][i] = fmaf(groups[i / 2].scale[half] * Codes::kDivisor, products[i], sums[pair][i]);
        }
      }
    }
    add_offsets(offsets, inputs, Codes::kOnes);
  }

  // With a group of activations in each column, and ones for its first half in the upper rows and for its
  // second in the lower, lane t gets the totals of the halves of groups 2t and 2t + 1.
  __device__ void add_offsets(const float (&offsets)[2][4], const PanelInputs& inputs, uint32_t ones) {
    const uint32_t first = threadIdx.x % 4 < 2 ? ones : 0;
    const Operands halves(0, [&](int) { return first; }, [&](int) { return ones - first; });
#pragma unroll
    for (int route = 0; route < kRoutes; ++route) {
      if (route > 0 && route % 2 == 0 && route >= inputs.count) break;
      float totals[4] = {};
      halves.accumulate<T>(totals, inputs.of<uint4>(route)[threadIdx.x % kWarp]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[route / 2][route % 2 + i / 4 * 2];
        sum = fmaf(offsets[i / 4][i % 4], totals[i % 4], sum);
      }
    }
  }

  template <class Group>
  __device__ void add_rounded(const Group& upper, const Group& lower, const PanelInputs& inputs, int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Operands weights[2] = {rounded_operands<F, T>(upper, lower, 8 * half),
                                   rounded_operands<F, T>(upper, lower, 8 * half + 4)};
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (pair > 0 && 2 * pair >= inputs.count) break;
        load(inputs, pair, step, half);
        weights[0].accumulate<T>(sums[pair], x[0]);
        weights[1].accumulate<T>(sums[pair], x[1]);
      }
    }
  }

  // float32 activations would lose bits in a Tensor Core.
  template <class Group>
  __device__ void add_float(const Group& upper, const Group& lower, const PanelInputs& inputs, int step) {
#pragma unroll
    for (int route = 0; route < kRoutes; ++route) {
      if (route >= inputs.count) break;
#pragma unroll
      for (int i = 0; i < kGroup; i += 4) {
        const float4 four = inputs.of<float4>(route)[((threadIdx.x % 4 * 2 + step) * kGroup + i) / 4];
        const auto add_dot = [&](float& sum, const Group& w) {
          sum =
              fmaf(w[i], four.x, fmaf(w[i + 1], four.y, fmaf(w[i + 2], four.z, fmaf(w[i + 3], four.w, sum))));
        };
        add_dot(sums[route / 2][route % 2], upper);
        add_dot(sums[route / 2][route % 2 + 2], lower);
      }
    }
  }
};

}  // namespace spillway::cuda
