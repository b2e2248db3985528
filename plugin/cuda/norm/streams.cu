// Both kernels write their sums, and each thread reads its own again once the row's norm is known.
#include "cuda/norm/streams.h"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kPiece = 8;  // columns that a thread takes at once
constexpr int kUsualStreams = 4;

using Piece = Vector<float, kPiece>;

template <class From>
__device__ __forceinline__ void add_scaled(const From* from, float factor, Piece& to) {
  const Loaded<From, kPiece> x(from);
  for (int i = 0; i < kPiece; ++i) to.at[i] += factor * x[i];
}

// Returns the sum of its squares.
__device__ __forceinline__ float store_sum(float* to, const Piece& sum) {
  store_vector(to, sum);
  float squares = 0;
  for (const float each : sum.at) squares += each * each;
  return squares;
}

template <class Branch, class T>
__global__ void __launch_bounds__(kMaxRowThreads) update_kernel(const __grid_constant__ StreamUpdate p) {
  const int64_t row = thread_row();
  const int all = p.streams * p.width, first = threadIdx.x * kPiece, step = blockDim.x * kPiece;
  await_previous();
  const int end = row < p.rows ? all : 0;  // rows may share a warp, whose lanes must all take part in the sum

  float squares = 0;
  for (int at = first; at < end; at += step) {
    const int to = at / p.width, column = at % p.width;
    const auto residual = [&](int stream) {
      return p.residual + (p.residual_by_stream ? row * p.streams + stream : row) * p.width + column;
    };
    Piece sum{};
    if (p.weights) {
      const float* const weights = p.weights + row * count_stream_weights(p.streams) + to;
#pragma unroll kUsualStreams
      for (int from = 0; from < p.streams; ++from)
        add_scaled(residual(from), weights[(1 + from) * p.streams], sum);
      add_scaled(static_cast<const Branch*>(p.branch) + row * p.width + column, *weights, sum);
      if (p.second) add_scaled(static_cast<const Branch*>(p.second) + row * p.width + column, *weights, sum);
    } else {
      sum = load_vector<kPiece>(residual(to));
    }
    squares += store_sum(p.sum + row * all + at, sum);
  }
  const float factor = rsqrtf(__fdividef(row_sum(squares), all) + p.epsilon);
  for (int at = first; at < end; at += step) {
    Piece normalized{};
    add_scaled(p.sum + row * all + at, factor, normalized);
    store_rounded(static_cast<T*>(p.normalized) + row * all + at, normalized);
  }
}

// In a second line of blocks, each thread finds one row's weights meanwhile.
template <class T>
__global__ void __launch_bounds__(kMaxRowThreads) collapse_kernel(const __grid_constant__ StreamCollapse p) {
  await_previous();
  if (blockIdx.y > 0) {
    const int64_t row = thread_row() * blockDim.x + threadIdx.x;
    if (row >= p.rows) return;
    return p.streams == kUsualStreams ? p.find_weights(row, kUsualStreams) : p.find_weights(row, p.streams);
  }
  const int64_t row = thread_row();
  const int first = threadIdx.x * kPiece, step = blockDim.x * kPiece, end = row < p.rows ? p.width : 0;

  float squares = 0;
  for (int column = first; column < end; column += step) {
    Piece sum{};
#pragma unroll kUsualStreams
    for (int stream = 0; stream < p.streams; ++stream)
      add_scaled(p.input + (row * p.streams + stream) * p.width + column, p.weight_in_sum(row, stream), sum);
    squares += store_sum(p.sum + row * p.width + column, sum);
  }
  const float factor = rsqrtf(__fdividef(row_sum(squares), p.width) + p.epsilon);
  for (int column = first; column < end; column += step) {
    Piece normalized = load_vector<kPiece>(p.sum + row * p.width + column);
    const Piece gains = load_vector<kPiece>(p.norm + column);
    for (int i = 0; i < kPiece; ++i) normalized.at[i] *= factor * gains.at[i];
    store_rounded(static_cast<T*>(p.normalized) + row * p.width + column, normalized);
  }
}

}  // namespace

void run(const StreamUpdate& p, Stream stream) {
  require_vector_aligned(p.residual, p.branch, p.second, p.sum, p.normalized);
  visit_half(p.branch_type, [&]<class Branch>(Branch) {
    visit_half(p.type, [&]<class T>(T) {
      launch(update_kernel<Branch, T>, threads_per_row(p.rows, p.streams * p.width / kPiece), stream, p);
    });
  });
}

void run(const StreamCollapse& p, Stream stream) {
  require_vector_aligned(p.input, p.norm, p.sum, p.normalized);
  Grid grid = threads_per_row(p.rows, p.width / kPiece);
  grid.blocks.y = p.has_weights() ? 2 : 1;
  visit_half(p.type, [&]<class T>(T) { launch(collapse_kernel<T>, grid, stream, p); });
}

}  // namespace spillway::cuda
