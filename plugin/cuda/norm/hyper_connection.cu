#include "cuda/norm/hyper_connection.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kVector = 4;  // elements, so that every pair of types has whole words
constexpr int kBatch = 4;   // branches whose loads are in flight together

// One branch's gates for kSize features from `column` on.
template <class M, int kSize>
struct Gate {
  Loaded<M, kSize> each;
  M all{};

  Gate() = default;
  __device__ Gate(StreamGates gates, int64_t branch, int width, int column) {
    const M* data = static_cast<const M*>(gates.data);
    if (gates.by_feature) each = Loaded<M, kSize>(data + branch * width + column);
    if (!gates.by_feature) all = data[branch];
  }
  __device__ float operator[](int i) const { return each[i] + float(all); }
};

template <class T, class M, int kSize>
__global__ void pre_mix_kernel(const PreMix p) {
  const auto [data, type, rows, branches, width] = p.streams;
  const int64_t row = thread_row();
  await_previous();
  if (row >= rows) return;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * kSize;
  if (column >= width) return;

  Vector<float, kSize> sum{};
#pragma unroll 1
  for (int first = 0; first < branches; first += kBatch) {
    Loaded<T, kSize> x[kBatch];
    Gate<M, kSize> gates[kBatch];
    for (int c = 0; c < kBatch; ++c) {
      if (first + c >= branches) break;
      const int64_t branch = row * branches + first + c;
      x[c] = Loaded<T, kSize>(static_cast<const T*>(data) + branch * width + column);
      gates[c] = {p.gates, branch, width, column};
    }
    for (int c = 0; c < kBatch; ++c) {
      for (int i = 0; i < kSize; ++i) {
        const bool sigmoid = std::is_same_v<T, M> && p.sigmoid;
        sum.at[i] += x[c][i] * (sigmoid ? round_to<T>(precise_sigmoid(gates[c][i])) : gates[c][i]);
      }
    }
  }
  for (int i = 0; i < kSize; ++i) sum.at[i] *= p.scale;
  store_rounded(static_cast<T*>(p.output) + row * width + column, sum);
}

template <class T, class M, int kSize>
__global__ void post_mix_kernel(const PostMix p) {
  const auto [data, type, rows, branches, width] = p.streams;
  const int64_t branch = thread_row();
  await_previous();
  if (branch >= rows * branches) return;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * kSize;
  if (column >= width) return;

  const int64_t row = int(branch) / branches, first = row * branches;
  const auto load = [&](const void* from, int64_t index) {
    return Loaded<T, kSize>(static_cast<const T*>(from) + index * p.streams.width + column);
  };
  const auto block = load(p.block, row);
  const Gate<M, kSize> gate(p.gates, branch, width, column);
  Vector<float, kSize> sum{};
#pragma unroll kBatch
  for (int c = 0; c < (p.mixing ? branches : 1); ++c) {
    const auto x = load(data, p.mixing ? first + c : branch);
    const float weight =
        p.mixing ? float(static_cast<const M*>(p.mixing)[(first + c) * branches + branch - first]) : 1;
    for (int i = 0; i < kSize; ++i) sum.at[i] += weight * x[i];
  }
  for (int i = 0; i < kSize; ++i) sum.at[i] += gate[i] * block[i];
  store_rounded(static_cast<T*>(p.output) + branch * width + column, sum);
}

// A thread for each of a row's `items`, in as many blocks as that takes.
Grid spread_rows(int64_t rows, int items) {
  constexpr int kThreads = 128;
  Grid grid = threads_per_row(rows, std::min(items, kThreads));
  grid.blocks.y = ceil_div(items, kThreads);
  return grid;
}

template <class Body>
void visit_types(const Streams& streams, const StreamGates& gates, Body body) {
  visit_float(streams.type,
              [&](auto element) { visit_float(gates.type, [&](auto gate) { body(element, gate); }); });
}

}  // namespace

void pre_mix(const PreMix& p, Stream stream) {
  const Streams& s = p.streams;
  const bool vectors = s.width % kVector == 0 && vector_aligned(s.data, p.gates.data, p.output);
  visit_types(s, p.gates, [&]<class T, class M>(T, M) {
    launch(vectors ? pre_mix_kernel<T, M, kVector> : pre_mix_kernel<T, M, 1>,
           spread_rows(s.rows, s.width / (vectors ? kVector : 1)), stream, p);
  });
}

void post_mix(const PostMix& p, Stream stream) {
  const Streams& s = p.streams;
  const bool vectors = s.width % kVector == 0 && vector_aligned(s.data, p.gates.data, p.block, p.output);
  visit_types(s, p.gates, [&]<class T, class M>(T, M) {
    launch(vectors ? post_mix_kernel<T, M, kVector> : post_mix_kernel<T, M, 1>,
           spread_rows(s.rows * s.branches, s.width / (vectors ? kVector : 1)), stream, p);
  });
}

}  // namespace spillway::cuda
