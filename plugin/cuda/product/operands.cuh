// Decoded weights as Tensor Core operands.
#pragma once

#include "cuda/runtime/mma.cuh"
#include "formats/formats.h"

namespace spillway::cuda {

// The word that holds a weight's code, and which byte of it that is. Weights 2i and 2i + 1 share a word.
struct CodePlace {
  uint32_t word;
  int byte;
};

__device__ __forceinline__ CodePlace find_code(const CodeGroup& group, int weight) {
  return {group.codes[weight / 4], weight % 4};
}

template <int kRun>
__device__ __forceinline__ CodePlace find_code(const ZippedGroup<kRun>& group, int weight) {
  return {group.zipped[group.place(weight) / 4], group.place(weight) % 4};
}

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
    const auto weight = [&](int n) {
      const CodePlace code = find_code(group, n);
      return fmaf(__uint_as_float(__byte_perm(code.word, 0x43, 0x4055 + (code.byte << 8))), scale, offset);
    };
    return pack<T>(weight(2 * i), weight(2 * i + 1));
  } else {
    return pack<T>(group[2 * i], group[2 * i + 1]);
  }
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

}  // namespace spillway::cuda
