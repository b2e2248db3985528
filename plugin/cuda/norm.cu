#include <algorithm>

#include "cuda/norm.h"
#include "cuda/vector.cuh"

namespace spillway::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kShortRows = 4;  // in a block, where one warp spans a row

// Each thread keeps its first kSize columns in registers, so most rows are read once.
template <class T, int kSize>
__global__ void __launch_bounds__(kMaxThreads) rms_norm_kernel(const RmsNorm p) {
  using Floats = Vector<float, kSize>;
  using Elements = Vector<T, kSize>;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, start = row * p.width;
  const int64_t skip_start = int64_t{static_cast<unsigned>(row) % p.skip_rows} * p.width;
  const int64_t first = threadIdx.x * kSize, step = blockDim.x * kSize;
  const auto load = [](const void* data, int64_t index) {
    return data ? load_vector<kSize>(static_cast<const T*>(data) + index) : Elements{};
  };
  const auto load_sum = [&](int64_t column) {
    const Elements x = load(p.input, start + column), skip = load(p.skip, skip_start + column);
    const Elements bias = load(p.bias, column);
    Floats sum;
    for (int i = 0; i < kSize; ++i) sum.at[i] = float(x.at[i]) + float(skip.at[i]) + float(bias.at[i]);
    return sum;
  };

  if (first < p.width) prefetch(static_cast<const T*>(p.scale) + first);
  await_previous();
  if (row >= p.rows) return;

  Floats sum{};
  Elements scale{};
  if (first < p.width) {
    scale = load(p.scale, first);
    sum = load_sum(first);
  }
  float squares = 0;
  for (const float x : sum.at) squares += x * x;
#pragma unroll 1
  for (int64_t column = first + step; column < p.width; column += step) {
    for (const float x : load_sum(column).at) squares += x * x;
  }
  squares = warp_sum(squares);
  if (blockDim.x > kWarp) {
    __shared__ float of_warp[kMaxThreads / kWarp];
    const int lane = threadIdx.x % kWarp;
    if (lane == 0) of_warp[threadIdx.x / kWarp] = squares;
    __syncthreads();
    squares = warp_sum(lane < blockDim.x / kWarp ? of_warp[lane] : 0);
  }
  const float factor = rsqrtf(squares / p.width + p.epsilon);

#pragma unroll 1
  for (int64_t column = first; column < p.width; column += step) {
    if (column != first) {
      scale = load(p.scale, column);
      sum = load_sum(column);
    }
    Elements rounded, normalized;
    for (int i = 0; i < kSize; ++i) {
      rounded.at[i] = sum.at[i];
      normalized.at[i] = sum.at[i] * factor * float(scale.at[i]);
    }
    store_vector(static_cast<T*>(p.output) + start + column, normalized);
    if (p.sum) store_vector(static_cast<T*>(p.sum) + start + column, rounded);
  }
}

}  // namespace

void normalize(const RmsNorm& p, Stream stream) {
  if (p.width == 0) return;
  visit_float(p.type, [&]<class T>(T) {
    constexpr int kSize = kVectorBytes / sizeof(T);
    const bool vectors =
        p.width % kSize == 0 && vector_aligned(p.input, p.skip, p.bias, p.scale, p.output, p.sum);
    const int threads = round_up(std::min(vectors ? p.width / kSize : p.width, kMaxThreads), kWarp);
    const int rows = threads == kWarp ? kShortRows : 1;
    launch(vectors ? rms_norm_kernel<T, kSize> : rms_norm_kernel<T, 1>,
           {dim3(ceil_div(int64_t{p.rows}, rows)), dim3(threads, rows)}, stream, p);
  });
}

}  // namespace spillway::cuda
