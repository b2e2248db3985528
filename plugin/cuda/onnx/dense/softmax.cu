// A thread keeps the first of its scores in registers, and reads the rest of a long row three times.
#include "cuda/onnx/dense/row_max.cuh"
#include "cuda/onnx/dense/softmax.h"

namespace spillway::cuda {
namespace {

constexpr int kHeld = 16, kPerLoad = 4;
constexpr int64_t kEnoughThreads = 1 << 15;

// Vectors are for an `inner` of 1.
template <class T, int kSize>
__global__ void __launch_bounds__(kMaxRowThreads) softmax_kernel(const Softmax p) {
  using Scores = Vector<float, kSize>;
  constexpr int kVectors = kHeld / kSize;
  const int64_t row = thread_row(), inner = kSize > 1 ? 1 : p.inner;
  const int64_t origin = row / inner * inner * p.length + row % inner;
  const T* input = static_cast<const T*>(p.input) + origin;
  const T* bias =
      p.bias ? static_cast<const T*>(p.bias) + row / p.bias_repeats % p.bias_rows * p.length : nullptr;
  T* output = static_cast<T*>(p.output) + origin;
  const int first = threadIdx.x * kSize, step = blockDim.x * kSize, rest = first + kVectors * step;
  await_previous();
  if (row >= p.outer * inner) return;

  const auto load = [&](int at) {
    const Loaded<T, kSize> x(input + at * inner),
        added = bias ? Loaded<T, kSize>(bias + at) : Loaded<T, kSize>();
    Scores scores;
    for (int i = 0; i < kSize; ++i) scores.at[i] = x[i] + added[i];
    return scores;
  };
  Scores held[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (first + v * step < p.length) held[v] = load(first + v * step);
  }
  const auto visit = [&](auto&& body) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (first + v * step < p.length) body(held[v], first + v * step);
    }
#pragma unroll 2
    for (int at = rest; at < p.length; at += step) body(load(at), at);
  };

  float largest = -INFINITY, sum = 0;
  visit([&](Scores x, int) {
    for (const float score : x.at) largest = fmaxf(largest, score);
  });
  largest = row_max(largest);
  visit([&](Scores x, int) {
    for (const float score : x.at) sum += __expf(score - largest);
  });
  sum = row_sum(sum);
  const float inverse = 1 / sum, log_sum = logf(sum);
  visit([&](Scores x, int at) {
    for (float& score : x.at)
      score = p.logarithm ? score - largest - log_sum : __expf(score - largest) * inverse;
    store_rounded(output + at * inner, x);
  });
}

}  // namespace

void softmax(const Softmax& p, Stream stream) {
  const int64_t rows = p.outer * p.inner;
  const bool vectors = p.inner == 1 && p.length % kPerLoad == 0 && vector_aligned(p.input, p.output, p.bias);
  // Across an inner axis, neighbouring rows are neighbours in memory, so one thread a row reads best.
  const bool alone = p.inner >= kWarp && rows >= kEnoughThreads;
  visit_float(p.type, [&]<class T>(T) {
    launch(vectors ? softmax_kernel<T, kPerLoad> : softmax_kernel<T, 1>,
           threads_per_row(rows, alone ? 1 : ceil_div(p.length, kHeld)), stream, p);
  });
}

}  // namespace spillway::cuda
