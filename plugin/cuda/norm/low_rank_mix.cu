// With few rows the time goes to reading two thin matrices. Each is read into registers while the small
// kernel before it runs. More rows of a half type go to matmul().
#include "cuda/norm/hyper_connection.h"
#include "cuda/onnx/matmul.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kMaxFewRows = 16;

// A row is one branch of one token.
template <class T, int kSize>
__global__ void __launch_bounds__(kMaxRowThreads) normalize_kernel(const LowRankMix p, T* normalized) {
  const int branches = p.streams.branches, width = p.streams.width;
  const int64_t row = thread_row(), start = row * width;
  const int first = threadIdx.x * kSize, step = blockDim.x * kSize;
  const auto load = [](const void* data, int64_t index) {
    return Loaded<T, kSize>(static_cast<const T*>(data) + index);
  };
  await_previous();
  if (row >= p.streams.rows * branches) return;

  const int64_t token = int(row) / branches, branch = int(row) % branches;
  const float gate = p.previous_block ? float(static_cast<const T*>(p.previous_gates)[row]) : 0;
  const auto load_stream = [&](int column) {
    const auto x = load(p.streams.data, start + column);
    const auto y = p.previous_block ? load(p.previous_block, token * width + column) : Loaded<T, kSize>{};
    Vector<float, kSize> sum;
    for (int i = 0; i < kSize; ++i) sum.at[i] = round_to<T>(x[i] + gate * y[i]);
    return sum;
  };
  Loaded<T, kSize> scale;
  Vector<float, kSize> values{};
  if (first < width) scale = load(p.scale, branch * width + first), values = load_stream(first);
  float squares = 0;
#pragma unroll 1
  for (int column = first; column < width; column += step) {
    const auto more = column == first ? values : load_stream(column);
    for (int i = 0; i < kSize; ++i) squares += more.at[i] * more.at[i];
  }
  const float factor = rsqrtf(row_sum(squares) / width + p.epsilon);
#pragma unroll 1
  for (int column = first; column < width; column += step) {
    if (column != first) scale = load(p.scale, branch * width + column), values = load_stream(column);
    if (p.new_streams) store_rounded(static_cast<T*>(p.new_streams) + start + column, values);
    for (int i = 0; i < kSize; ++i) values.at[i] = values.at[i] * factor * scale[i];
    store_rounded(normalized + start + column, values);
  }
}

// One input against one or two matrices. The depth is cut into parts, whose results are float if several.
struct Projection {
  struct Side {
    const void* matrix;  // [depth, columns]
    void* output;        // [parts, rows, columns]
    int columns;
  };

  const void* input;  // [rows, depth]
  Side first, second;
  int rows, depth, parts;
};

// A tile of a matrix is kAcross vectors wide and kTileDepth deep, and meets kTileRows rows.
constexpr int kAcross = 8, kDown = 32, kHeld = 12, kTileDepth = kDown * kHeld, kTileRows = 8;
constexpr int kThreads = kAcross * kDown, kWarps = kThreads / kWarp;

template <class T>
constexpr int kTileColumns = kAcross * kVectorBytes / sizeof(T);

// Blocks are (tile of rows, tile of columns, part). The kernel before it does not write the matrices, and has
// itself waited for all that may have.
template <class T>
__global__ void __launch_bounds__(kThreads) project_kernel(const Projection p) {
  constexpr int kColumns = kTileColumns<T>, kSize = kColumns / kAcross;
  using Weights = Loaded<T, kSize>;
  __shared__ float inputs[kTileRows][kTileDepth];
  __shared__ float sums[kTileRows][kWarps][kColumns];
  const int first_tiles = ceil_div(p.first.columns, kColumns);
  const auto [matrix, output, columns] = blockIdx.y < first_tiles ? p.first : p.second;
  const int first_column = (blockIdx.y - (blockIdx.y < first_tiles ? 0 : first_tiles)) * kColumns;
  const int first_row = blockIdx.x * kTileRows, rows = min(kTileRows, p.rows - first_row);
  const int across = threadIdx.x % kAcross * kSize, down = threadIdx.x / kAcross;
  const int column = first_column + across, begin = blockIdx.z * kTileDepth;
  const bool aligned = columns % kSize == 0 && vector_aligned(matrix);

#pragma unroll 1
  for (int start = begin; start < p.depth; start += p.parts * kTileDepth) {
    Weights weights[kHeld];
    const T* from = static_cast<const T*>(matrix) + int64_t{start + down} * columns + column;
    const int left = column < columns ? p.depth - start - down : 0;
    if (aligned) {
#pragma unroll
      for (int k = 0; k < kHeld; ++k) {
        if (k * kDown < left) weights[k] = Weights(from + int64_t{k} * kDown * columns);
      }
    } else {
#pragma unroll
      for (int k = 0; k < kHeld; ++k) {
        Vector<T, kSize> some;
        for (int i = 0; i < kSize; ++i) {
          some.at[i] =
              k * kDown < left && column + i < columns ? from[int64_t{k} * kDown * columns + i] : T{};
        }
        memcpy(&weights[k].words, &some, sizeof some);
      }
    }
    await_previous();

    T staged[kTileRows * kTileDepth / kThreads];  // all loads are in flight before the first store
#pragma unroll
    for (int i = 0; i < kTileRows * kTileDepth / kThreads; ++i) {
      const int row = (i * kThreads + threadIdx.x) / kTileDepth,
                k = start + (i * kThreads + threadIdx.x) % kTileDepth;
      staged[i] = row < rows && k < p.depth
                      ? static_cast<const T*>(p.input)[int64_t{first_row + row} * p.depth + k]
                      : T{};
    }
#pragma unroll
    for (int i = 0; i < kTileRows * kTileDepth / kThreads; ++i)
      (&inputs[0][0])[i * kThreads + threadIdx.x] = staged[i];
    __syncthreads();

#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      float sum[kSize] = {};
#pragma unroll
      for (int k = 0; k < kHeld; ++k) {
        const float x = inputs[row][k * kDown + down];
        for (int i = 0; i < kSize; ++i) sum[i] += x * weights[k][i];
      }
      for (int step = kAcross; step < kWarp; step *= 2) {
        for (int i = 0; i < kSize; ++i) sum[i] += __shfl_xor_sync(kAllLanes, sum[i], step);
      }
      if (threadIdx.x % kWarp >= kAcross) continue;
      float* to = sums[row][threadIdx.x / kWarp] + across;
      for (int i = 0; i < kSize; ++i) to[i] = sum[i] + (start == begin ? 0 : to[i]);
    }
    __syncthreads();
  }

  for (int item = threadIdx.x; item < rows * kColumns; item += kThreads) {
    const int row = item / kColumns, at = item % kColumns;
    if (first_column + at >= columns) continue;
    float total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += sums[row][warp][at];
    const int64_t index = (int64_t{blockIdx.z} * p.rows + first_row + row) * columns + first_column + at;
    store_float(output, p.parts > 1 ? DType::f32 : kTypeOf<T>, index, total);
  }
}

// From the results of `down`, which has the rank and then the branches as its sides, a row a token.
template <class T>
__global__ void activate_kernel(const LowRankMix p, const Projection down, T* hidden) {
  const int64_t row = thread_item() / (p.rank + p.streams.branches);
  const int column = thread_item() % (p.rank + p.streams.branches);
  const bool gate = column >= p.rank;
  const Projection::Side side = gate ? down.second : down.first;
  const int64_t index = row * side.columns + column - (gate ? p.rank : 0);
  await_previous();
  if (row >= down.rows) return;

  float sum = down.parts == 1 ? float(static_cast<const T*>(side.output)[index]) : 0;
  constexpr int kBatch = 32;  // parts whose loads are in flight together
  for (int first = 0; down.parts > 1 && first < down.parts; first += kBatch) {
    const int64_t stride = int64_t{down.rows} * side.columns;
    const float* parts = static_cast<const float*>(side.output) + first * stride + index;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum += first + i < down.parts ? parts[i * stride] : 0;
  }
  sum = round_to<T>(sum);
  const float x = round_to<T>(gate ? sum / p.gate_divisor : sum * p.silu_alpha);
  (gate ? static_cast<T*>(p.next_gates) : hidden)[index] =
      round_to<T>(precise_sigmoid(x)) * (gate ? p.gate_factor : x);
}

// Allocates the outputs.
template <class T>
void project(Projection& p, const Scratch& scratch, Stream stream) {
  int tiles = 0;
  for (Projection::Side* side : {&p.first, &p.second}) {
    if (side->columns == 0) continue;
    side->output =
        scratch(int64_t{p.parts} * p.rows * side->columns * (p.parts > 1 ? sizeof(float) : sizeof(T)));
    tiles += ceil_div(side->columns, kTileColumns<T>);
  }
  if (p.rows <= kMaxFewRows || !is_half(kTypeOf<T>)) {
    return launch(project_kernel<T>, {dim3(ceil_div(p.rows, kTileRows), tiles, p.parts), kThreads}, stream,
                  p);
  }
  for (const Projection::Side& side : {p.first, p.second}) {
    if (side.columns == 0) continue;
    const DenseMatMul product{p.input, side.matrix, side.output, kTypeOf<T>, p.rows, p.depth, side.columns};
    const int64_t bytes = workspace_bytes(product);
    matmul(product, bytes > 0 ? scratch(bytes) : nullptr, stream);
  }
}

}  // namespace

void low_rank_mix(const LowRankMix& p, const Scratch& scratch, Stream stream) {
  const Streams& s = p.streams;
  if (s.rows == 0) return;
  visit_float(s.type, [&]<class T>(T) {
    constexpr int kSize = kVectorBytes / sizeof(T);
    const int features = s.branches * s.width;
    T* const normalized = static_cast<T*>(scratch(sizeof(T) * s.rows * features));
    T* const hidden = static_cast<T*>(scratch(sizeof(T) * s.rows * p.rank));
    const bool vectors =
        s.width % kSize == 0 && vector_aligned(s.data, p.scale, p.previous_block, p.new_streams);
    launch(vectors ? normalize_kernel<T, kSize> : normalize_kernel<T, 1>,
           threads_per_row(s.rows * s.branches, s.width / (vectors ? kSize : 1)), stream, p, normalized);

    const int parts = s.rows <= kMaxFewRows ? ceil_div(features, kTileDepth) : 1;
    Projection down{normalized, {p.down, nullptr, p.rank}, {p.inject, nullptr, s.branches}, s.rows, features,
                    parts};
    project<T>(down, scratch, stream);
    launch(activate_kernel<T>, thread_per_item(int64_t{s.rows} * (p.rank + s.branches)), stream, p, down,
           hidden);
    Projection up{hidden, {p.up, nullptr, features}, {}, s.rows, p.rank, 1};
    project<T>(up, scratch, stream);
    pre_mix({.streams = {normalized, s.type, s.rows, s.branches, s.width},
             .gates = {up.first.output, s.type, true},
             .output = p.output,
             .scale = p.reduction_scale,
             .sigmoid = true},
            stream);
  });
}

}  // namespace spillway::cuda
