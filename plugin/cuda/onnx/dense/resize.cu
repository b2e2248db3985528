// One kernel lists the taps of each output row and column, and the next applies them.
#include <cmath>

#include "cuda/onnx/dense/cubic.cuh"
#include "cuda/onnx/dense/resize.h"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

using Filter = Resize::Filter;

constexpr int kPlanes = 4;  // a thread takes one position in so many

struct alignas(8) Tap {
  int index;  // negative outside the input
  float weight;
};

struct Table {
  Tap* data;  // [output, taps]
  int taps;
};

int count_taps(const Resize::Axis& axis) {
  if (axis.filter < Filter::linear) return 1;
  const double radius = (axis.filter == Filter::linear ? 1 : 2) / double{axis.narrowing};
  return narrow<int>(2 * static_cast<int64_t>(std::ceil(radius)), "the filter's width");
}

// The second row of blocks is for the width.
__global__ void list_kernel(const Resize p, Table rows, Table columns) {
  const Resize::Axis axis = blockIdx.y ? p.width : p.height;
  const Table table = blockIdx.y ? columns : rows;
  const int64_t y = thread_item();
  await_previous();
  if (y >= axis.output) return;
  Tap* taps = table.data + y * table.taps;
  const float x = (y + axis.shift) * axis.numerator / axis.denominator + axis.offset;
  const bool outside = p.extrapolate && !(x >= 0 && x <= axis.input - 1);
  const auto clamped = [&](int64_t index) {
    return outside ? -1 : int(min(max(index, int64_t{0}), int64_t{axis.input - 1}));
  };
  const float whole = floorf(x), part = x - whole;
  if (axis.filter < Filter::linear) {
    const bool up = axis.filter == Filter::ceil         ? part > 0
                    : axis.filter == Filter::round_down ? part > 0.5f
                                                        : axis.filter == Filter::round_up && part >= 0.5f;
    *taps = {clamped(int64_t{int(whole)} + up), 1};
    return;
  }
  float sum = 0;
  for (int i = 0; i < table.taps; ++i) {
    const int step = i + 1 - table.taps / 2;
    const int64_t index = int64_t{int(whole)} + step;
    const float distance = (step - part) * axis.narrowing;
    float weight =
        axis.filter == Filter::cubic ? cubic_weight(distance, p.cubic_a) : fmaxf(1 - fabsf(distance), 0);
    if (p.exclude_outside && (index < 0 || index >= axis.input)) weight = 0;
    taps[i] = {clamped(index), weight};
    sum += weight;
  }
  for (int i = 0; i < table.taps && sum != 0; ++i) taps[i].weight /= sum;
}

// A thread's position in its first plane, and how many planes it takes.
struct Place {
  int64_t input, output, input_step, output_step;
  int row, column, planes;

  __device__ explicit Place(const Resize& p)
      : input_step(p.inner * p.height.input * p.width.input),
        output_step(p.inner * p.height.output * p.width.output) {
    const int64_t first = thread_item() / output_step * kPlanes, at = thread_item() % output_step;
    const int64_t pixel = at / p.inner;
    row = pixel / p.width.output, column = pixel - int64_t{row} * p.width.output;
    input = first * input_step + (at - pixel * p.inner), output = first * output_step + at;
    planes = min(p.outer - first, int64_t{kPlanes});
  }

  __device__ int64_t source(const Resize& p, Tap y, Tap x) const {
    return input + (int64_t{y.index} * p.width.input + x.index) * p.inner;
  }
};

template <class Word>
__global__ void nearest_kernel(const Resize p, Table rows, Table columns) {
  const Place at(p);
  await_previous();
  const Word* input =
      static_cast<const Word*>(p.input) + at.source(p, rows.data[at.row], columns.data[at.column]);
  Word words[kPlanes];
#pragma unroll
  for (int i = 0; i < kPlanes; ++i) words[i] = i < at.planes ? input[i * at.input_step] : 0;
#pragma unroll
  for (int i = 0; i < kPlanes; ++i) {
    if (i < at.planes) static_cast<Word*>(p.output)[at.output + i * at.output_step] = words[i];
  }
}

template <class T>
__global__ void filter_kernel(const Resize p, Table rows, Table columns) {
  const Place at(p);
  await_previous();
  const Tap *ys = rows.data + int64_t{at.row} * rows.taps,
            *xs = columns.data + int64_t{at.column} * columns.taps;
  const bool outside = ys->index < 0 || xs->index < 0;
  float sums[kPlanes] = {};
#pragma unroll 1
  for (int y = 0; y < rows.taps && !outside; ++y) {
#pragma unroll 2
    for (int x = 0; x < columns.taps; ++x) {
      const T* input = static_cast<const T*>(p.input) + at.source(p, ys[y], xs[x]);
      const float weight = ys[y].weight * xs[x].weight;
#pragma unroll
      for (int i = 0; i < kPlanes; ++i)
        sums[i] += i < at.planes && weight != 0 ? weight * float(input[i * at.input_step]) : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kPlanes; ++i) {
    if (i < at.planes) static_cast<T*>(p.output)[at.output + i * at.output_step] = outside ? p.fill : sums[i];
  }
}

int64_t count_entries(const Resize::Axis& axis) { return int64_t{axis.output} * count_taps(axis); }

}  // namespace

int64_t workspace_bytes(const Resize& p) {
  return (count_entries(p.height) + count_entries(p.width)) * sizeof(Tap);
}

void resize(const Resize& p, void* workspace, Stream stream) {
  const Table rows{static_cast<Tap*>(workspace), count_taps(p.height)};
  const Table columns{rows.data + count_entries(p.height), count_taps(p.width)};
  Grid lists = thread_per_item(std::max(p.height.output, p.width.output));
  lists.blocks.y = 2;
  launch(list_kernel, lists, stream, p, rows, columns);

  const Grid grid = thread_per_item(ceil_div(p.outer, kPlanes) * p.height.output * p.width.output * p.inner);
  const auto with = [&](auto kernel) { launch(kernel, grid, stream, p, rows, columns); };
  if (rows.taps > 1 || columns.taps > 1 || p.extrapolate)
    return visit_float(p.type, [&]<class T>(T) { with(filter_kernel<T>); });
  const int bytes = size_of(p.type);
  with(bytes == 1   ? nearest_kernel<uint8_t>
       : bytes == 2 ? nearest_kernel<uint16_t>
                    : nearest_kernel<uint32_t>);
}

}  // namespace spillway::cuda
