#include "cuda/onnx/dense/channels.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kPerThread = 4;
constexpr int kPiece = 4096;  // a group's statistics are gathered in pieces of so many elements

struct Line {
  float mean, scale, bias;
};

__device__ __noinline__ Line line_of(const ChannelMap& p, int64_t plane) {
  const int64_t channel = plane % p.planes.channels;
  const auto read = [](ChannelMap::Parameter x, int64_t at) { return load_float(x.data, x.type, at); };
  Line line{0, 1, p.bias.data ? read(p.bias, channel) : 0};
  if (p.scale.data) {
    const int64_t entry = p.group ? plane / p.group : channel;
    line.mean = read(p.mean, entry);
    line.scale = read(p.scale, channel) * rsqrtf(read(p.variance, entry) + p.epsilon);
  }
  return line;
}

// A thread's elements may cross into the next planes.
template <class T, int kSize>
__global__ void map_kernel(const __grid_constant__ ChannelMap p) {
  const int64_t first = thread_item() * kSize;
  int64_t plane = first / p.planes.inner, left = (plane + 1) * p.planes.inner - first;
  await_previous();
  if (first >= p.planes.elements()) return;
  const Loaded<T, kSize> x(static_cast<const T*>(p.planes.input) + first);
  Loaded<T, kSize> addend;
  if (p.addend) addend = Loaded<T, kSize>(static_cast<const T*>(p.addend) + first);
  Line line = line_of(p, plane);
  Vector<float, kSize> y;
#pragma unroll
  for (int i = 0; i < kSize; ++i, --left) {
    if (left == 0) line = line_of(p, ++plane), left = p.planes.inner;
    y.at[i] = (x[i] - line.mean) * line.scale + line.bias + addend[i];
    if (p.activation.kind != Activation::Kind::identity) y.at[i] = activate(p.activation, y.at[i]);
  }
  store_rounded(static_cast<T*>(p.planes.output) + first, y);
}

struct Groups {
  int64_t count, length, pieces;  // the last two of each

  explicit Groups(const ChannelMap& p)
      : count(p.planes.batch * p.planes.channels / p.group),
        length(p.group * p.planes.inner),
        pieces(ceil_div(length, kPiece)) {}

  __device__ int size_of_piece(int64_t piece) const { return min(length - piece * kPiece, int64_t{kPiece}); }
};

// Each piece's mean, and its sum of squares about that mean.
template <class T>
__global__ void piece_kernel(const T* input, Groups groups, float2* moments) {
  const int64_t row = thread_row(), piece = row % groups.pieces;
  await_previous();
  if (row >= groups.count * groups.pieces) return;
  const int size = groups.size_of_piece(piece);
  input += row / groups.pieces * groups.length + piece * kPiece;
  float sum = 0, squares = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < size; i += blockDim.x) sum += float(input[i]);
  const float mean = row_sum(sum) / size;
#pragma unroll 8
  for (int i = threadIdx.x; i < size; i += blockDim.x)
    squares += (float(input[i]) - mean) * (float(input[i]) - mean);
  squares = row_sum<1>(squares);
  if (threadIdx.x == 0) moments[row] = {mean, squares};
}

__global__ void join_kernel(const float2* moments, Groups groups, float* means, float* variances) {
  const int64_t row = thread_row();
  await_previous();
  if (row >= groups.count) return;
  moments += row * groups.pieces;
  float sum = 0, squares = 0;
  for (int64_t i = threadIdx.x; i < groups.pieces; i += blockDim.x)
    sum += moments[i].x * groups.size_of_piece(i);
  const float mean = row_sum(sum) / groups.length;
  for (int64_t i = threadIdx.x; i < groups.pieces; i += blockDim.x)
    squares += moments[i].y + (moments[i].x - mean) * (moments[i].x - mean) * groups.size_of_piece(i);
  squares = row_sum<1>(squares);
  if (threadIdx.x == 0) means[row] = mean, variances[row] = squares / groups.length;
}

__global__ void response_kernel(const LocalResponse p) {
  const Planes& x = p.planes;
  const int64_t item = thread_item(), channel = item / x.inner % x.channels;
  await_previous();
  if (item >= x.elements()) return;
  const int64_t last = min(int64_t{p.size / 2}, x.channels - 1 - channel);
  float squares = 0;
  for (int64_t step = -min(int64_t{(p.size - 1) / 2}, channel); step <= last; ++step) {
    const float value = load_float(x.input, x.type, item + step * x.inner);
    squares += value * value;
  }
  const float factor = powf(p.bias + p.alpha / p.size * squares, -p.beta);
  store_float(x.output, x.type, item, load_float(x.input, x.type, item) * factor);
}

}  // namespace

void map_channels(const ChannelMap& p, Stream stream) {
  const int64_t count = p.planes.elements();
  const bool vectors = count % kPerThread == 0 && vector_aligned(p.planes.input, p.planes.output, p.addend);
  visit_float(p.planes.type, [&]<class T>(T) {
    launch(vectors ? map_kernel<T, kPerThread> : map_kernel<T, 1>,
           thread_per_item(vectors ? count / kPerThread : count), stream, p);
  });
}

int64_t statistics_bytes(const ChannelMap& p) {
  const Groups groups(p);
  return groups.count * (groups.pieces + 1) * sizeof(float2);
}

void normalize_groups(ChannelMap p, void* workspace, Stream stream) {
  const Groups groups(p);
  const int64_t pieces = groups.count * groups.pieces;
  auto* moments = static_cast<float2*>(workspace);
  float *means = reinterpret_cast<float*>(moments + pieces), *variances = means + groups.count;
  visit_float(p.planes.type, [&]<class T>(T) {
    launch(piece_kernel<T>, threads_per_row(pieces, std::min<int64_t>(groups.length, kPiece) / 16), stream,
           static_cast<const T*>(p.planes.input), groups, moments);
  });
  launch(join_kernel, threads_per_row(groups.count, groups.pieces), stream, moments, groups, means,
         variances);
  p.mean = {means, DType::f32}, p.variance = {variances, DType::f32};
  map_channels(p, stream);
}

void normalize_response(const LocalResponse& p, Stream stream) {
  launch(response_kernel, thread_per_item(p.planes.elements()), stream, p);
}

}  // namespace spillway::cuda
