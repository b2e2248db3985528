// A long sum with few outputs is split among blocks, and a second launch adds their parts in a fixed order.
#include <type_traits>

#include "cuda/reduce.h"
#include "cuda/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kBatch = 8;                    // loads that a thread keeps in flight
constexpr int kTermsPerThread = 4 * kBatch;  // more than this are worth a split
constexpr int kMaxSplits = 1024;

// The output is [kept.count, gridDim.y].
template <class T>
__global__ void __launch_bounds__(kMaxRowThreads)
    reduce_kernel(const __grid_constant__ Reduction p, DType output_type) {
  using Sum = std::conditional_t<std::is_integral_v<T>, T, float>;
  const int64_t row = thread_row(), step = gridDim.y * blockDim.x;
  const T* input = static_cast<const T*>(p.input) + p.kept.locate(row).a;
  await_previous();
  if (row >= p.kept.count) return;
  Sum sum = 0;
  for (int64_t term = blockIdx.y * blockDim.x + threadIdx.x; term < p.summed.count;) {
    T terms[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i, term += step) {
      if (term >= p.summed.count) continue;
      terms[i] = input[p.summed.rank == 1 ? term * p.summed.axes[0].stride.a : p.summed.locate(term).a];
    }
    for (const Sum value : terms) sum += value;
  }
  sum = row_sum(sum);
  if (threadIdx.x != 0) return;
  if constexpr (std::is_integral_v<T>) {
    static_cast<T*>(p.output)[row * gridDim.y + blockIdx.y] = sum;
  } else {
    store_float(p.output, output_type, row * gridDim.y + blockIdx.y, sum);
  }
}

// Neighbouring threads read neighbouring elements: those of one sum, or else of different sums.
Grid plan(const Reduction& p) {
  const bool along_rows = p.summed.axes[0].stride.a == 1;
  Grid grid = threads_per_row(p.kept.count, along_rows ? ceil_div(p.summed.count, kBatch) : 1);
  const int64_t resident = int64_t{properties().multiprocessors} * 2 * kMaxRowThreads;
  const int64_t room = resident / std::max<int64_t>(p.kept.count * grid.threads.x, 1);
  const int64_t wanted = ceil_div(p.summed.count, grid.threads.x * kTermsPerThread);
  grid.blocks.y = std::clamp<int64_t>(std::min(room, wanted), 1, kMaxSplits);
  return grid;
}

DType partial_type(const Reduction& p) { return is_float(p.type) ? DType::f32 : p.type; }

void launch_reduction(const Reduction& p, Grid grid, DType output_type, Stream stream) {
  const auto with = [&]<class T>(T) { launch(reduce_kernel<T>, grid, stream, p, output_type); };
  if (is_float(p.type)) return visit_float(p.type, with);
  p.type == DType::i32 ? with(uint32_t{}) : with(uint64_t{});
}

}  // namespace

int64_t workspace_bytes(const Reduction& p) {
  const int splits = plan(p).blocks.y;
  return splits == 1 ? 0 : p.kept.count * splits * size_of(partial_type(p));
}

void reduce(const Reduction& p, void* workspace, Stream stream) {
  const Grid grid = plan(p);
  const int splits = grid.blocks.y;
  if (splits == 1) return launch_reduction(p, grid, p.type, stream);
  launch_reduction({p.input, workspace, p.type, p.kept, p.summed}, grid, partial_type(p), stream);
  Reduction parts{workspace, p.output, partial_type(p)};
  parts.kept.wrap(p.kept.count, {splits, 0});
  parts.summed.wrap(splits, {1, 0});
  launch_reduction(parts, threads_per_row(p.kept.count, ceil_div(splits, kBatch)), p.type, stream);
}

}  // namespace spillway::cuda
