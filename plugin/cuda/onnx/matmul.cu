// A block computes one tile of the output over a split of the depth. There are splits only where the tiles
// alone would leave the device idle, and sum_kernel adds them in a fixed order.
#include <algorithm>

#include "cuda/onnx/matmul.h"
#include "cuda/runtime/tiles.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

constexpr int kThreads = 4 * kWarp, kBlocksPerMultiprocessor = 2;
constexpr int kMaxSplits = 16;

// Each of the four warps holds kStack x 16 rows and kWidth columns of the tile.
template <int kRowWarps, int kWarpStack, int kWarpWidth, int kStepDepth, int kRingStages>
struct Tiling {
  static constexpr int kStack = kWarpStack, kWidth = kWarpWidth, kDepth = kStepDepth, kStages = kRingStages;
  static constexpr int kColumnWarps = 4 / kRowWarps;
  static constexpr int kRows = kRowWarps * kStack * 16, kColumns = kColumnWarps * kWidth;
  static constexpr int kElementsOfA = kRows * SharedTile<__half, kDepth>::kPitch;
  static constexpr int kStageElements = kElementsOfA + kDepth * SharedTile<__half, kColumns>::kPitch;
  static constexpr int kSharedBytes = kStages * kStageElements * sizeof(__half);
  static_assert(kSharedBytes <= 99 << 10);
};

using FewRows = Tiling<1, 1, 16, 128, 4>;  // bound by memory: a deep ring keeps most of `b`'s tile in flight
using ManyRows = Tiling<2, 4, 64, 32, 4>;

struct Plan {
  int row_tiles, column_tiles, splits;
  int split_depth;
  bool a_aligned, b_aligned;  // every row, to a chunk
  float* partials;            // [splits, batch, rows, columns]
};

// Rows that are not aligned go through registers, an element at a time.
template <int kRows, class T, int kColumns>
__device__ void load_tile(SharedTile<T, kColumns> tile, const T* from, int64_t stride, int rows, int columns,
                          bool aligned) {
  if (aligned) return copy_tile<kRows, kThreads>(tile, from, stride, rows, columns);
  constexpr int kStep = kThreads / kColumns;
  const int row = threadIdx.x / kColumns, column = threadIdx.x % kColumns;
  const int left = column < columns ? rows - row : 0;
  from += row * stride + column;
  T values[kRows / kStep];  // all loads are in flight before the first store
#pragma unroll
  for (int i = 0; i < kRows; i += kStep, from += kStep * stride) values[i / kStep] = i < left ? *from : T{};
#pragma unroll
  for (int i = 0; i < kRows; i += kStep) *tile.at(row + i, column) = values[i / kStep];
}

template <class T, class Tiles>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    matmul_kernel(const __grid_constant__ DenseMatMul p, const Plan plan) {
  constexpr int kDepth = Tiles::kDepth, kStages = Tiles::kStages;
  extern __shared__ uint4 shared[];
  const auto tile_a = [&](int step) {
    return SharedTile<T, kDepth>{reinterpret_cast<T*>(shared) + step % kStages * Tiles::kStageElements};
  };
  const auto tile_b = [&](int step) {
    return SharedTile<T, Tiles::kColumns>{tile_a(step).data + Tiles::kElementsOfA};
  };

  const int first_row = blockIdx.x % plan.row_tiles * Tiles::kRows;
  const int first_column = blockIdx.x / plan.row_tiles % plan.column_tiles * Tiles::kColumns;
  const int matrix = blockIdx.x / plan.row_tiles / plan.column_tiles;
  const int begin = blockIdx.y * plan.split_depth, depth = min(plan.split_depth, p.depth - begin);
  const Offsets at = p.batch.locate(matrix);
  const T* a = static_cast<const T*>(p.a) + (at.a * p.rows + first_row) * p.depth + begin;
  const T* b = static_cast<const T*>(p.b) + (at.b * p.depth + begin) * p.columns + first_column;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int warp_row = warp / Tiles::kColumnWarps * Tiles::kStack * 16;
  const int warp_column = warp % Tiles::kColumnWarps * Tiles::kWidth;
  await_previous();

  // The first steps only fill the ring.
  float sums[Tiles::kStack][Tiles::kWidth / 8][4] = {};
#pragma unroll 1
  for (int step = 1 - kStages; step * kDepth < depth; ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    const int ahead = step + kStages - 1, k = ahead * kDepth;
    if (k < depth) {
      load_tile<Tiles::kRows>(tile_a(ahead), a + k, p.depth, p.rows - first_row, depth - k, plan.a_aligned);
      load_tile<kDepth>(tile_b(ahead), b + int64_t{k} * p.columns, p.columns, depth - k,
                        p.columns - first_column, plan.b_aligned);
    }
    commit_copies();
    if (step < 0) continue;
#pragma unroll
    for (int inner = 0; inner < kDepth; inner += 16) {
      uint32_t x[Tiles::kStack][4], y[4];
#pragma unroll
      for (int i = 0; i < Tiles::kStack; ++i) tile_a(step).from(warp_row).load_a(x[i], i * 16, inner);
#pragma unroll
      for (int column = 0; column < Tiles::kWidth; column += 16) {
        tile_b(step).from(0, warp_column).load_b(y, inner, column);
        multiply<T>(sums, column, x, y);
      }
    }
  }

  // Through shared memory, so that neighbouring threads write neighbouring columns.
  constexpr int kPitch = Tiles::kColumns + 8;
  static_assert(Tiles::kRows * kPitch * sizeof(float) <= Tiles::kSharedBytes);
  float* results = reinterpret_cast<float*>(shared);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * Tiles::kStack; ++i) {
    float* to = results + (warp_row + i * 8 + lane / 4) * kPitch + warp_column + lane % 4 * 2;
#pragma unroll
    for (int n = 0; n < Tiles::kWidth / 8; ++n) {
      *reinterpret_cast<float2*>(to + n * 8) = {sums[i / 2][n][i % 2 * 2], sums[i / 2][n][i % 2 * 2 + 1]};
    }
  }
  __syncthreads();
  const int column = threadIdx.x % Tiles::kColumns, rows = min(Tiles::kRows, p.rows - first_row);
  if (first_column + column >= p.columns) return;
  const int64_t origin =
      ((blockIdx.y * p.batch.count + matrix) * p.rows + first_row) * p.columns + first_column;
  for (int row = threadIdx.x / Tiles::kColumns; row < rows; row += kThreads / Tiles::kColumns) {
    const int64_t index = origin + int64_t{row} * p.columns + column;
    if (plan.splits > 1) {
      plan.partials[index] = results[row * kPitch + column];
    } else {
      static_cast<T*>(p.output)[index] = results[row * kPitch + column];
    }
  }
}

__global__ void sum_kernel(const float* partials, int splits, int64_t count, void* output, DType type) {
  const int64_t item = thread_item();
  await_previous();
  if (item >= count) return;
  float sum = 0;
#pragma unroll
  for (int split = 0; split < kMaxSplits; ++split) sum += split < splits ? partials[split * count + item] : 0;
  store_float(output, type, item, sum);
}

int64_t count_outputs(const DenseMatMul& p) { return p.batch.count * p.rows * p.columns; }

template <class Body>
void visit_plan(const DenseMatMul& p, Body&& body) {
  if (count_outputs(p) == 0) return;
  const auto with = [&]<class Tiles>(Tiles tiles) {
    Plan plan{ceil_div(p.rows, Tiles::kRows), ceil_div(p.columns, Tiles::kColumns)};
    const int blocks = narrow<int>(p.batch.count * plan.row_tiles * plan.column_tiles, "the number of tiles");
    const int wanted =
        std::clamp(kBlocksPerMultiprocessor * properties().multiprocessors / blocks, 1, kMaxSplits);
    plan.split_depth = std::max(round_up(ceil_div(p.depth, wanted), Tiles::kDepth), 256);
    plan.splits = 1 + std::max(p.depth - 1, 0) / plan.split_depth;
    plan.a_aligned = p.depth % kChunk == 0 && vector_aligned(p.a);
    plan.b_aligned = p.columns % kChunk == 0 && vector_aligned(p.b);
    body(tiles, plan, blocks);
  };
  p.rows <= kMaxFewDenseRows ? with(FewRows{}) : with(ManyRows{});
}

}  // namespace

int64_t workspace_bytes(const DenseMatMul& p) {
  int splits = 1;
  visit_plan(p, [&](auto, const Plan& plan, int) { splits = plan.splits; });
  return splits == 1 ? 0 : splits * count_outputs(p) * sizeof(float);
}

void matmul(const DenseMatMul& p, void* workspace, Stream stream) {
  visit_plan(p, [&]<class Tiles>(Tiles, Plan plan, int blocks) {
    plan.partials = static_cast<float*>(workspace);
    visit_half(p.type, [&]<class T>(T) {
      launch(matmul_kernel<T, Tiles>, {dim3(blocks, plan.splits), kThreads, Tiles::kSharedBytes}, stream, p,
             plan);
    });
    if (plan.splits == 1) return;
    launch(sum_kernel, thread_per_item(count_outputs(p)), stream, plan.partials, plan.splits,
           count_outputs(p), p.output, p.type);
  });
}

}  // namespace spillway::cuda
