// What the two product kernels share: a block's rows and routes, weights as Tensor Core operands, the
// epilogue.
//
// A warp owns 16 rows of weights. Lane 4g + t decodes whole groups of rows g and g + 8, so a group's scales
// are decoded once. Activations are read in the same order, which leaves the sum unchanged.
#pragma once

#include "cuda/mma.cuh"
#include "cuda/product/product.h"

namespace spillway::cuda {

inline constexpr int kWarpRows = 16;

// A pair puts 8 rows of gate in the warp's upper half and the same 8 of up in its lower half.
SPILLWAY_SHARED int outputs_per_warp(const Product& p) {
  return p.epilogue == Product::Epilogue::pair ? kWarpRows / 2 : kWarpRows;
}

// A task as one block sees it.
struct Tile {
  const uint8_t *codes, *up_codes;
  int expert, first, count, cpu_rows;
  bool missed;

  __device__ Tile(const Product& p, int capacity) {
    if (p.tasks) {
      const Task& task = p.tasks[blockIdx.y];
      codes = task.weights.codes[p.projection], up_codes = task.weights.codes[kUp];
      expert = task.expert, first = task.first, count = task.count, missed = task.missed;
      cpu_rows = p.projection == kDown ? task.cpu_outer : task.cpu_inner;
    } else {
      codes = up_codes = p.bank.codes.data;
      expert = cpu_rows = 0, first = blockIdx.y * capacity, count = min(capacity, p.rows - first),
      missed = false;
    }
  }

  __device__ int route(const Product& p, int i) const {
    return p.tasks ? p.sorted_routes[first + i] : first + i;
  }

  // Row `i` of the 16 of the warp whose outputs start at `first_row`. Rows past the end repeat the last.
  __device__ const uint8_t* row(const Product& p, int first_row, int i) const {
    const bool is_up = p.epilogue == Product::Epilogue::pair && i >= 8;
    const int index = min(first_row + (is_up ? i - 8 : i), p.bank.rows - 1);
    return is_up ? up_codes + index * p.up.codes.row_stride : codes + index * p.bank.codes.row_stride;
  }
};

template <class T>
inline constexpr DType kTypeOf = std::is_same_v<T, float>    ? DType::f32
                                 : std::is_same_v<T, __half> ? DType::f16
                                                             : DType::bf16;

// Word `i` of a group's weights once they are rounded to T.
template <class T, class Group>
__device__ __forceinline__ uint32_t rounded_word(const Group& group, int i) {
  if constexpr (std::is_same_v<T, float>) {
    uint32_t word;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(group[i]));
    return word;
  } else if constexpr (std::is_same_v<Group, FloatGroup<kTypeOf<T>>>) {
    return group.words[i];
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

template <class T, class Group>
__device__ __forceinline__ Operands rounded_operands(const Group& upper, const Group& lower, int first_word) {
  return Operands(
      first_word, [&](int i) { return rounded_word<T>(upper, i); },
      [&](int i) { return rounded_word<T>(lower, i); });
}

// Writes output column `row` for the block's routes. `sum(i, column)` is the product of its i-th route with
// weight row `column` of the block's, which are numbered 16 a warp.
template <class T, class Sum>
__device__ __forceinline__ void write_outputs(const Product& p, const Tile& tile, const int* routes,
                                              int first_row, int outputs, Sum sum) {
  using enum Product::Epilogue;
  const int local = threadIdx.x % outputs, row = first_row + local, step = blockDim.x / outputs;
  if (row >= p.bank.rows) return;
  const float bias = p.bank.bias_of(tile.expert, row);
  const auto each_route = [&](auto write) {
    for (int i = threadIdx.x / outputs; i < tile.count; i += step)
      write(i, int64_t{routes[i]} * p.bank.rows + row);
  };
  T* output = static_cast<T*>(p.output);
  if (p.epilogue == raw) {
    each_route([&](int i, int64_t at) { static_cast<float*>(p.output)[at] = sum(i, local) + bias; });
  } else if (p.epilogue == activate) {
    each_route([&](int i, int64_t at) { output[at] = T(p.activation(float(T(sum(i, local) + bias)))); });
  } else if (p.epilogue == pair) {
    const int column = local / 8 * kWarpRows + local % 8;
    const float up_bias = p.up.bias_of(tile.expert, row);
    each_route([&](int i, int64_t at) {
      output[at] = T(p.activation(sum(i, column) + bias, sum(i, column + 8) + up_bias));
    });
  } else {
    each_route(
        [&](int i, int64_t at) { output[at] = T(p.activation(sum(i, local) + bias, p.stored_up[at])); });
  }
}

}  // namespace spillway::cuda
