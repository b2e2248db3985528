// The arithmetic of the product for few routes: a warp's 16 weight rows against one panel of columns.
//
// Lane 4g + t decodes groups 2t and 2t + 1 of rows g and g + 8, so a group's scales are decoded once. The
// Tensor Cores serve as one dot product a lane: columns 2t and 2t + 1 of the activation operand hold
// activations for lane t's group and zeros for the other lanes', so each lane gets its own group's sums back
// and can scale them in FP32. The two columns are two routes, or where there is only one, the group's two
// halves.
#pragma once

#include "cuda/product/operands.cuh"
#include "cuda/product/panels.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {

// A byte permutation makes each code an exact value of T, (code + kBias) / kDivisor. In float16 that is a
// subnormal number: a bias would cancel more bits of the sums than that type's results can spare.
template <class T, int kBits>
struct ExactCodes {
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  static constexpr float kBias = kHalf || kBits == 8 ? 0 : 128, kDivisor = kHalf        ? 0x1p24f
                                                                           : kBits == 8 ? -1
                                                                                        : 1;
  static constexpr uint32_t kOnes = kHalf ? 0x3c003c00 : 0x3f803f80;

  template <class Group>
  __device__ static uint32_t word(const Group& group, int i) {
    const CodePlace first = find_code(group, 2 * i), second = find_code(group, 2 * i + 1);
    const uint32_t pair = __byte_perm(first.word, kHalf ? 0 : 0x43, 0x4040 + first.byte + (second.byte << 8));
    if constexpr (kHalf || kBits < 8) return pair;
    // bfloat16 has room for seven bits. From 128 on, v is twice the code; so -code is max(128 - v/2, 0) -
    // v/2.
    uint32_t negated;
    asm("{ .reg .b32 r; fma.rn.relu.bf16x2 r, %1, %2, %3; fma.rn.bf16x2 %0, %1, %2, r; }"
        : "=r"(negated)
        : "r"(pair), "r"(0xbf00bf00), "r"(0x43004300));
    return negated;
  }

  // In float16 this saves putting the bytes in order first. A selector's top bit gives a byte's sign, which
  // is 0.
  __device__ static uint32_t word(const NibbleGroup& group, int i) {
    const uint32_t word = group.nibbles[i / 4];
    if constexpr (kHalf)
      return choose_bytes(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, 0x8480 + i % 4 * 0x101);
    return ExactCodes::word(static_cast<const CodeGroup&>(group), i);
  }
};

template <class T>
inline constexpr int kInputPitch = input_pitch(sizeof(T));

// One panel of the activations of a task's routes, in shared memory.
template <class T, int kRoutes>
class PanelInputs {
 public:
  // `zeros` is aligned to 128 bytes, and so is each later move.
  __device__ PanelInputs(const uint8_t* first, const uint8_t* zeros, unsigned lane, int count)
      : count(count), feeds_(lane / 8 == lane % 4), lane_(lane), first_(first) {
    operand_ = feeds_ ? first + lane % 4 * 128 + lane / 4 % 2 * (kRoutes == 1 ? 32 : kInputPitch<T>)
                      : zeros + (shared_address(first) + 64) % 128;  // in other banks
  }

  __device__ void move(int bytes) { first_ += bytes, operand_ += feeds_ ? bytes : 0; }

  // The lane's activation operand for eight columns of its groups.
  __device__ uint4 operand(int pair, int column) const {
    const int stride = feeds_ ? 2 * kInputPitch<T> : 2 * kInputPitch<T> % 128;
    return *reinterpret_cast<const uint4*>(operand_ + pair * stride + column * sizeof(T));
  }

  // The panel has a chunk for each lane.
  __device__ uint4 chunk(int route) const {
    return reinterpret_cast<const uint4*>(first_ + route * kInputPitch<T>)[lane_];
  }

  // Four columns of the lane's groups.
  __device__ float4 floats(int route, int column) const {
    return reinterpret_cast<const float4*>(first_ + route * kInputPitch<T>)[lane_ % 4 * 16 + column / 4];
  }

  __device__ unsigned lane() const { return lane_; }

  const int count;

 private:
  const bool feeds_;
  const unsigned lane_;
  const uint8_t *first_, *operand_;
};

template <class F, class T, int kRoutes>
struct LaneSums {
  using Inputs = PanelInputs<T, kRoutes>;

  float sums[kRoutes][2] = {};  // of the upper and the lower row

  // `unpack(i, step)` gives the lane's first or second group of its upper or lower row.
  template <class Unpack>
  __device__ void add_panel(Unpack unpack, const Inputs& inputs, bool round_weights) {
    if constexpr (F::kCodeBits > 0 && !std::is_same_v<T, float>) {
      if (!round_weights) return add_exact(unpack, inputs);
    }
#pragma unroll 1
    for (int step = 0; step < 2; ++step) {
      const auto upper = unpack(0, step), lower = unpack(1, step);
      if constexpr (std::is_same_v<T, float>) {
        add_float(upper, lower, inputs, step);
      } else {
        add_group([&](int word) { return rounded_operands<F, T>(upper, lower, word); },
                  [](int, int) { return 1.f; }, inputs, step);
      }
    }
  }

  // Adds up a route's sums across the warp. Each lane gets those of one row, `row_of(lane)`.
  __device__ float row_total(int route, unsigned lane) const {
    const bool lower = lane & 2;
    const float sum = (lower ? sums[route][1] : sums[route][0]) +
                      __shfl_xor_sync(kAllLanes, lower ? sums[route][0] : sums[route][1], 2);
    return sum + __shfl_xor_sync(kAllLanes, sum, 1);
  }
  __device__ static unsigned row_of(unsigned lane) { return lane / 4 + (lane & 2) * 4; }

 private:
  // `operands(word)` gives eight columns of the two rows, and `scale(i, half)` multiplies their products.
  template <class MakeOperands, class Scale>
  __device__ void add_group(MakeOperands operands, Scale scale, const Inputs& inputs, int step) {
    const Operands weights[4] = {operands(0), operands(4), operands(8), operands(12)};
#pragma unroll
    for (int first = 0; first < kRoutes; first += 2) {
      if ((first == 2 || first == 4) && first >= inputs.count) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = step * kGroup + (kRoutes == 1 ? 0 : 16 * half);
        float products[4] = {};
        weights[2 * half].accumulate<T>(products, inputs.operand(first / 2, column));
        weights[2 * half + 1].accumulate<T>(products, inputs.operand(first / 2, column + 8));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums[(first + i % 2) % kRoutes][i / 2];
          if (kRoutes > 1 || i % 2 == half) sum = fmaf(scale(i / 2, half), products[i], sum);
        }
      }
    }
  }

  template <class Unpack>
  __device__ void add_exact(Unpack unpack, const Inputs& inputs) {
    using Codes = ExactCodes<T, F::kCodeBits>;
    float offsets[2][4];  // of the upper and the lower row, by half and then step
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const decltype(unpack(0, 0)) groups[2] = {unpack(0, step), unpack(1, step)};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = groups[i / 2].scale[i % 2], offset = groups[i / 2].offset[i % 2];
        offsets[i / 2][i % 2 * 2 + step] = Codes::kBias == 0 ? offset : fmaf(-Codes::kBias, scale, offset);
      }
      const auto upper = [&](int i) { return Codes::word(groups[0], i); };
      const auto lower = [&](int i) { return Codes::word(groups[1], i); };
      add_group([&](int word) { return Operands(word, upper, lower); },
                [&](int i, int half) { return groups[i].scale[half] * Codes::kDivisor; }, inputs, step);
    }
    add_offsets(offsets, inputs, Codes::kOnes);
  }

  // With a group of activations in each column, and ones for its first half in the upper rows and for its
  // second in the lower, lane t gets the totals of the halves of groups 2t and 2t + 1.
  __device__ void add_offsets(const float (&offsets)[2][4], const Inputs& inputs, uint32_t ones) {
    const uint32_t first = inputs.lane() % 4 < 2 ? ones : 0;
    const Operands halves(0, [&](int) { return first; }, [&](int) { return ones - first; });
#pragma unroll
    for (int route = 0; route < kRoutes; ++route) {
      if ((route == 2 || route == 4) && route >= inputs.count) break;
      float totals[4] = {};
      halves.accumulate<T>(totals, inputs.chunk(route));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[route][i / 4] = fmaf(offsets[i / 4][i % 4], totals[i % 4], sums[route][i / 4]);
    }
  }

  // float32 activations would lose bits in a Tensor Core.
  template <class Group>
  __device__ void add_float(const Group& upper, const Group& lower, const Inputs& inputs, int step) {
#pragma unroll
    for (int route = 0; route < kRoutes; ++route) {
      if (route >= inputs.count) break;
#pragma unroll
      for (int i = 0; i < kGroup; i += 4) {
        const float4 four = inputs.floats(route, step * kGroup + i);
        const auto add_dot = [&](float& sum, const Group& w) {
          sum =
              fmaf(w[i], four.x, fmaf(w[i + 1], four.y, fmaf(w[i + 2], four.z, fmaf(w[i + 3], four.w, sum))));
        };
        add_dot(sums[route][0], upper);
        add_dot(sums[route][1], lower);
      }
    }
  }
};

}  // namespace spillway::cuda
