#include <numbers>

#include "cuda/norm/hyper_connection.h"
#include "cuda/norm/residual_sum.cuh"

namespace spillway::cuda {
namespace {

// A "row" of the grid is one stream of one row. Each thread keeps its first piece in registers, so most
// are read once.
template <class Branch, class T, bool kNormsBranch>
__global__ void __launch_bounds__(kMaxRowThreads)
    residual_norm_kernel(const __grid_constant__ ResidualNorm p) {
  const unsigned item = thread_row(), row = item / p.streams;
  const int64_t start = int64_t{item} * p.width;
  const float* const weight = p.weight + item % p.streams * p.width;
  const unsigned first = threadIdx.x * kPiece, step = blockDim.x * kPiece;
  Piece sum{}, weights{};
  admit_next();  // a product, whose weights take longer to arrive than this kernel runs
  if (row == 0 && first < p.width) prefetch(weight + first);
  if (kNormsBranch && row == 0 && first < p.width) prefetch(p.branch_weight + first);
  await_previous();
  if (row >= p.rows) return;

  const ResidualSum<Branch, kNormsBranch> sums(p, item, row);
  if (first < p.width) weights = load_vector<kPiece>(weight + first), sum = sums.at(first);
  float squares = sum_of_squares(sum);
#pragma unroll 1
  for (unsigned column = first + step; column < p.width; column += step)
    squares += sum_of_squares(sums.at(column));
  const float factor = rsqrtf(__fdividef(row_sum(squares), p.width) + p.epsilon);

#pragma unroll 1
  for (unsigned column = first; column < p.width; column += step) {
    if (column != first) weights = load_vector<kPiece>(weight + column), sum = sums.at(column);
    Piece normalized;
    for (int i = 0; i < kPiece; ++i) normalized.at[i] = sum.at[i] * factor * weights.at[i];
    store_rounded(static_cast<T*>(p.normalized) + start + column, normalized);
    store_vector(p.sum + start + column, sum);
  }
}

__device__ __forceinline__ float activate_gate(NormGate::Gate kind, float x) {
  const float share = precise_sigmoid(kind == NormGate::Gate::gelu ? gelu_logit(x) : x);
  return kind == NormGate::Gate::sigmoid ? share : share * x;
}

// A "row" of the grid is one group of one row.
template <class T, int kSize>
__global__ void __launch_bounds__(kMaxRowThreads) norm_gate_kernel(const __grid_constant__ NormGate p) {
  const unsigned item = thread_row(), row = item / p.groups, group = item % p.groups;
  const unsigned first = threadIdx.x * kSize, step = blockDim.x * kSize;
  const T* const input = static_cast<const T*>(p.input.data) + p.input(row, group);
  const T* const gate = static_cast<const T*>(p.gate.data) + p.gate(row, group);
  const float* const weight = p.weight + group * p.weight_step;
  admit_next();
  if (row == 0 && p.weight && first < p.size) prefetch(weight + first);
  await_previous();
  // Groups may share a warp, whose lanes must all take part in the sum.
  const unsigned size = row < p.rows ? p.size : 0;

  Loaded<T, kSize> values, gates;
  float weights[kSize];
  const auto load = [&](unsigned column) {
    values = Loaded<T, kSize>(input + column);
    if (p.gate.data) gates = Loaded<T, kSize>(gate + column);
    for (int i = 0; i < kSize; ++i) weights[i] = p.weight ? weight[column + i] : 1;
  };
  if (first < size) load(first);
  float factor = 1;
  if (p.weight) {
    float squares = 0;
#pragma unroll 1
    for (unsigned column = first; column < size; column += step) {
      if (column != first) load(column);
      for (int i = 0; i < kSize; ++i) {
        const float x = p.gate_first ? values[i] * activate_gate(p.activation, gates[i]) : values[i];
        squares += x * x;
      }
    }
    factor = rsqrtf(__fdividef(row_sum(squares), p.size) + p.epsilon);
  }
#pragma unroll 1
  for (unsigned column = first; column < size; column += step) {
    if (size > step) load(column);
    Vector<float, kSize> result;
    for (int i = 0; i < kSize; ++i) {
      // Comparisons stand where fminf would turn a NaN into the limit.
      const float x = values[i] > p.limit ? p.limit : values[i] < -p.limit ? -p.limit : values[i];
      result.at[i] = x * factor * weights[i];
      if (p.gate.data) result.at[i] *= activate_gate(p.activation, gates[i] > p.limit ? p.limit : gates[i]);
    }
    store_rounded(static_cast<T*>(p.output) + int64_t{item} * p.size + column, result);
  }
}

template <class T>
__global__ void block_conv_kernel(const __grid_constant__ BlockConv p) {
  const int64_t item = thread_item();
  const int row = item / p.width, column = item % p.width;
  await_previous();
  if (row >= p.rows) return;
  float sum = 0;
  for (int tap = 0; tap < p.tap_count && tap <= row % p.block; ++tap) {
    const float delta = static_cast<const T*>(p.deltas.data)[p.deltas(row, tap) + column / p.group_size];
    const float input = static_cast<const T*>(p.input)[item - int64_t{tap} * p.width];
    sum += (p.taps[tap * p.width + column] + delta) * input;
  }
  static_cast<T*>(p.output)[item] = sum;
}

// Whole turns are dropped in float64: a float32 angle would be wrong at a late position.
__global__ void rotations_kernel(const Rotations p) {
  const int64_t item = thread_item(), count = int64_t{p.tokens} * p.pairs;
  await_previous();
  if (item >= count) return;
  const double turns =
      p.positions[item / p.pairs] * p.frequencies[item % p.pairs] * (std::numbers::inv_pi / 2);
  float sine, cosine;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
  store_float(p.output, p.type, item, cosine * p.magnitude);
  store_float(p.output, p.type, count + item, sine * p.magnitude);
}

template <class T>
__global__ void turn_back_kernel(const __grid_constant__ TurnBack p) {
  const int64_t head = thread_item() / p.turn.pairs;
  await_previous();
  if (head >= int64_t{p.turn.tokens} * p.heads) return;
  p.turn.apply<T>(head / p.heads, thread_item() % p.turn.pairs, static_cast<T*>(p.data) + head * p.size, -1);
}

__global__ void route_scores_kernel(const __grid_constant__ RouteScores p) {
  const int64_t row = thread_item() / p.experts;
  await_previous();
  if (row < p.rows) p.find(row, thread_item() % p.experts);
}

}  // namespace

void run(const ResidualNorm& p, Stream stream) {
  require_vector_aligned(p.residual, p.weight, p.branch, p.second, p.branch_weight, p.sum, p.normalized);
  const int items = narrow<int>(int64_t{p.rows} * p.streams, "the number of streams");
  visit_half(p.branch_type, [&]<class Branch>(Branch) {
    visit_half(p.type, [&]<class T>(T) {
      launch(p.branch_weight ? residual_norm_kernel<Branch, T, true> : residual_norm_kernel<Branch, T, false>,
             threads_per_row(items, p.width / kPiece), stream, p);
    });
  });
}

void run(const StreamMix& p, Stream stream) {
  pre_mix({.streams = {p.input, p.type, p.rows, p.streams, p.width},
           .gates = {p.gate, p.type, true},
           .output = p.output,
           .scale = 1.f / p.streams,
           .sigmoid = true},
          stream);
}

void run(const BlockConv& p, Stream stream) {
  visit_half(p.type, [&]<class T>(T) {
    launch(block_conv_kernel<T>, thread_per_item(int64_t{p.rows} * p.width), stream, p);
  });
}

void run(const NormGate& problem, Stream stream) {
  NormGate p = problem;
  // Without a norm, a long group is cut into pieces that more multiprocessors can share.
  if (constexpr int kLongest = 1024; !p.weight && p.groups == 1 && p.size > kLongest) {
    p.size = p.input.group_step = p.gate.group_step = std::min(problem.size & -problem.size, kLongest);
    p.groups = problem.size / p.size;
  }
  const int rows = narrow<int>(int64_t{p.rows} * p.groups, "the number of groups");
  const int steps = p.size | p.input.row_step | p.input.group_step | p.gate.row_step | p.gate.group_step;
  const bool vectors = steps % kPiece == 0 && vector_aligned(p.input.data, p.gate.data, p.output);
  visit_half(p.type, [&]<class T>(T) {
    launch(vectors ? norm_gate_kernel<T, kPiece> : norm_gate_kernel<T, 1>,
           threads_per_row(rows, vectors ? p.size / kPiece : p.size), stream, p);
  });
}

void run(const Rotations& p, Stream stream) {
  launch(rotations_kernel, thread_per_item(int64_t{p.tokens} * p.pairs), stream, p);
}

void run(const TurnBack& p, Stream stream) {
  visit_half(p.type, [&]<class T>(T) {
    launch(turn_back_kernel<T>, thread_per_item(int64_t{p.turn.tokens} * p.heads * p.turn.pairs), stream, p);
  });
}

void run(const RouteScores& p, Stream stream) {
  launch(route_scores_kernel, thread_per_item(int64_t{p.rows} * p.experts), stream, p);
}

}  // namespace spillway::cuda
