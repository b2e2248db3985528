// The scales and zero points of planar formats, which come straight from global memory.
#pragma once

#include "cuda/product/tile.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {

// Completes `n` groups that a planar format has unpacked. Other formats' groups stay as they are.
template <class F, int n>
struct GroupScales {
  Packing::Step steps[2][n];

  template <class Group>
  __device__ Group complete(int i, Group weights) const {
    if constexpr (kIsPlanar<F>) {
      for (int half = 0; half < 2; ++half) weights.set(half, steps[half][i].size, steps[half][i].zero);
    }
    return weights;
  }
};

// The bits from which those come. Nothing waits for memory until `convert`, so they can be asked for early.
// `row(i)` and `group(i)` say which the i-th group is. Past the end of a row, its last scale repeats.
template <class F, int n>
class StoredScales {
 public:
  template <class Row, class Group>
  __device__ void load(const Scaling& rule, Row row, Group group, int half = 0) {
    if constexpr (kIsPlanar<F>) {
      const auto block = [&](int i) { return block_of(rule, 2 * group(i) + half); };
      load_numbers(rule.type, [&](int i) { return row(i).scales; }, block, scales_);
      if (!has_zeros(rule)) return;
      if (rule.zeros == Scaling::Zeros::floats)
        return load_numbers(rule.type, [&](int i) { return row(i).zeros; }, block, zeros_);
#pragma unroll
      for (int i = 0; i < n; ++i) {
        const unsigned bit = row(i).zero_skew + block(i) * F::kCodeBits;
        const uint8_t* const at = global(row(i).zeros) + bit / 8;
        zeros_[i] = F::kCodeBits == 3 && bit % 8 > 5 ? at[0] | at[1] << 8 : at[0];
      }
    }
  }

  template <class Row, class Group>
  __device__ GroupScales<F, n> convert(const Scaling& rule, Row row, Group group) const {
    GroupScales<F, n> out{};
    if constexpr (kIsPlanar<F>) {
      convert(rule, row, group, 0, out.steps[0]);
#pragma unroll
      for (int i = 0; i < n; ++i) out.steps[1][i] = out.steps[0][i];
      if (rule.block_shift == 0) {  // their neighbours are in L1 by now
        StoredScales second;
        second.load(rule, row, group, 1);
        second.convert(rule, row, group, 1, out.steps[1]);
      }
    }
    return out;
  }

 private:
  __device__ static const uint8_t* global(const uint8_t* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }

  __device__ static unsigned block_of(const Scaling& rule, int half) {
    return min(half, rule.halves - 1) >> rule.block_shift;
  }

  __device__ static bool has_zeros(const Scaling& rule) {
    return F::kHasZeroPoints && rule.zeros != Scaling::Zeros::none;
  }

  template <class Row, class Block>
  __device__ static void load_numbers(DType type, Row row, Block block, uint32_t (&bits)[n]) {
    const auto load_as = [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < n; ++i) bits[i] = reinterpret_cast<const Bits*>(global(row(i)))[block(i)];
    };
    if (F::kHasByteScales) return load_as(uint8_t{});
    if (is_half(type)) return load_as(uint16_t{});
    if (type == DType::f32) return load_as(uint32_t{});
#pragma unroll
    for (int i = 0; i < n; ++i) bits[i] = __float_as_uint(1);
  }

  __device__ static float number(DType type, uint32_t bits) {
    if (F::kHasByteScales) return type == DType::e4m3 ? e4m3_to_float(bits) : e8m0_to_float(bits);
    return type == DType::f16 ? f16_to_float(bits) : float_from_bits(bits << (type == DType::bf16 ? 16 : 0));
  }

  template <class Row, class Group, class Step>
  __device__ void convert(const Scaling& rule, Row row, Group group, int half, Step (&steps)[n]) const {
#pragma unroll
    for (int i = 0; i < n; ++i) steps[i] = {F::kUnit * number(rule.type, scales_[i]), F::kZero};
    if (!has_zeros(rule)) return;
#pragma unroll
    for (int i = 0; i < n; ++i) {
      const unsigned bit = row(i).zero_skew + block_of(rule, 2 * group(i) + half) * F::kCodeBits;
      steps[i].zero = rule.zeros == Scaling::Zeros::floats ? number(rule.type, zeros_[i])
                                                           : zeros_[i] >> bit % 8 & ((1 << F::kCodeBits) - 1);
    }
  }

  uint32_t scales_[n] = {}, zeros_[n] = {};
};

// Asks L2 for a row's scales and zero points. This thread is number `part` of the `parts` that share the row.
template <class F>
__device__ __forceinline__ void prefetch_scales(const Product& p, const WeightRow<F>& row, int part,
                                                int parts) {
  if constexpr (kIsPlanar<F>) {
    const Scaling& rule = p.bank.scaling;
    const int bytes = rule.blocks * p.scale_bytes;
    const int zero_bytes = rule.zeros == Scaling::Zeros::floats   ? bytes
                           : rule.zeros == Scaling::Zeros::packed ? rule.zero_row_bits / 8
                                                                  : 0;
#pragma unroll 1
    for (int at = 64 * part; at < bytes; at += 64 * parts) {
      prefetch(row.scales + at);
      if (at < zero_bytes) prefetch(row.zeros + at);
    }
  }
}

// A group of a row in global memory.
template <class F>
__device__ __forceinline__ auto read_group(const Product& p, const WeightRow<F>& row, int group) {
  const auto of_row = [&](int) { return row; };
  const auto of_group = [&](int) { return group; };
  StoredScales<F, 1> stored;
  stored.load(p.bank.scaling, of_row, of_group);
  return stored.convert(p.bank.scaling, of_row, of_group).complete(0, unpack_in_place<F>(row.codes, group));
}

}  // namespace spillway::cuda
