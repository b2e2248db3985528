#include "cuda/experts/shared_expert.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

template <class T, int kSize>
__global__ void __launch_bounds__(kMaxRowThreads) split_router_kernel(const RouterSplit p) {
  const int64_t row = thread_row();
  const T* input = static_cast<const T*>(p.input) + row * (p.experts + 2 * p.inner);
  const SwishOf<T> swish{p.silu};
  await_previous();
  if (row >= p.rows) return;
#pragma unroll 1
  for (int column = threadIdx.x * kSize; column < p.experts + p.inner; column += blockDim.x * kSize) {
    const auto first = load_vector<kSize>(input + column);
    if (column < p.experts) {
      store_vector(static_cast<T*>(p.logits) + row * p.experts + column, first);
      continue;
    }
    const auto up = load_vector<kSize>(input + column + p.inner);
    Vector<float, kSize> activated;
    for (int i = 0; i < kSize; ++i) activated.at[i] = swish(first.at[i], up.at[i]);
    store_rounded(static_cast<T*>(p.activated) + row * p.inner + (column - p.experts), activated);
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kMaxRowThreads) gated_add_kernel(const GatedAdd p) {
  const int64_t row = thread_row(), start = row * p.width;
  const unsigned first = threadIdx.x * kSize, step = blockDim.x * kSize;
  const auto load = [](const void* data, int64_t index) {
    return Loaded<T, kSize>(static_cast<const T*>(data) + index);
  };
  if (row == 0 && p.projected && first < p.depth) prefetch(static_cast<const T*>(p.weight) + first);
  await_previous();
  if (row >= p.rows) return;

  Loaded<T, kSize> x, y;  // in flight during the projection
  if (first < p.width) x = load(p.x, start + first), y = load(p.y, start + first);
  float gate = 0;
  if (p.projected) {
#pragma unroll 1
    for (unsigned column = first; column < p.depth; column += step) {
      const auto a = load(p.gate, row * p.depth + column), b = load(p.weight, column);
      for (int i = 0; i < kSize; ++i) gate += a[i] * b[i];
    }
    gate = round_to<T>(precise_sigmoid(round_to<T>(row_sum(gate))));
  } else {
    gate = static_cast<const T*>(p.gate)[row];
  }
#pragma unroll 1
  for (unsigned column = first; column < p.width; column += step) {
    if (column != first) x = load(p.x, start + column), y = load(p.y, start + column);
    Vector<float, kSize> sum;
    for (int i = 0; i < kSize; ++i) sum.at[i] = x[i] + round_to<T>(__fmul_rn(y[i], gate));
    store_rounded(static_cast<T*>(p.output) + start + column, sum);
  }
}

}  // namespace

void split_router(const RouterSplit& p, Stream stream) {
  constexpr int kSize = 4;
  const bool vectors =
      p.experts % kSize == 0 && p.inner % kSize == 0 && vector_aligned(p.input, p.logits, p.activated);
  visit_half(p.type, [&]<class T>(T) {
    launch(vectors ? split_router_kernel<T, kSize> : split_router_kernel<T, 1>,
           threads_per_row(p.rows, (p.experts + p.inner) / (vectors ? kSize : 1)), stream, p);
  });
}

void gated_add(const GatedAdd& p, Stream stream) {
  visit_float(p.type, [&]<class T>(T) {
    constexpr int kSize = kVectorBytes / sizeof(T);
    const bool vectors = p.width % kSize == 0 && vector_aligned(p.x, p.y, p.output) &&
                         (!p.projected || (p.depth % kSize == 0 && vector_aligned(p.gate, p.weight)));
    launch(vectors ? gated_add_kernel<T, kSize> : gated_add_kernel<T, 1>,
           threads_per_row(p.rows, std::max(p.width, p.depth) / (vectors ? kSize : 1)), stream, p);
  });
}

}  // namespace spillway::cuda
