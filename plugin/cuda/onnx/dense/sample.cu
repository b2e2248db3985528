#include "cuda/onnx/dense/cubic.cuh"
#include "cuda/onnx/dense/sample.h"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

using Filter = GridSample::Filter;
using Outside = GridSample::Outside;

constexpr int kChannels = 4;  // a thread of GridSample takes one position in so many
constexpr float kFar = 1 << 30;

// The taps along one axis of GridSample.
struct Line {
  int first = 0, count = 1, extent;
  float distance = 0;  // of the first

  __device__ int index(const GridSample& p, int tap) const {  // negative for a zero
    const int at = first + tap;
    if (at >= 0 && at < extent) return at;
    if (p.outside == Outside::zeros) return -1;
    if (p.outside == Outside::border || extent == 1) return at < 0 ? 0 : extent - 1;
    const unsigned period = 2u * (extent - p.align_corners),
                   phase = (at < 0 ? -at - !p.align_corners : at) % period;
    return phase < extent ? phase : period - phase - !p.align_corners;
  }

  __device__ float weight(int tap) const {
    return count == 4 ? cubic_weight(distance + tap, -0.75f) : 1 - fabsf(distance + tap);
  }
};

__device__ __noinline__ Line line_of(const GridSample& p, int64_t point, int axis) {
  Line line{.extent = p.images.extents[axis]};
  if (axis < 3 - p.rank) return line;
  const float given = load_float(p.grid, p.grid_type, point * p.rank + 2 - axis);
  float x = p.align_corners ? (given + 1) / 2 * (line.extent - 1) : ((given + 1) * line.extent - 1) / 2;
  x = fminf(fmaxf(x, -kFar), kFar);
  line.count = 1 << int(p.filter);
  line.first = p.filter == Filter::nearest ? rintf(x) : floorf(x) - (p.filter == Filter::cubic);
  line.distance = p.filter == Filter::nearest ? 0 : line.first - x;
  return line;
}

__global__ void grid_kernel(const __grid_constant__ GridSample p) {
  const Images& images = p.images;
  const int64_t position = thread_item() % p.positions, rest = thread_item() / p.positions;
  const int64_t chunks = ceil_div(images.channels, kChannels), image = rest / chunks,
                channel = rest % chunks * kChannels;
  const int64_t plane = image * images.channels + channel, point = image * p.positions + position;
  await_previous();
  if (image >= images.batch) return;
  const Line zs = line_of(p, point, 0), ys = line_of(p, point, 1), xs = line_of(p, point, 2);
  float sums[kChannels] = {};
#pragma unroll 1
  for (int tap = 0; tap < zs.count * ys.count; ++tap) {
    const int z = zs.index(p, tap / ys.count), y = ys.index(p, tap % ys.count);
    const float outer = zs.weight(tap / ys.count) * ys.weight(tap % ys.count);
#pragma unroll 1
    for (int i = 0; i < xs.count; ++i) {
      const int x = xs.index(p, i);
      if (z < 0 || y < 0 || x < 0) continue;
      const int at = (z * ys.extent + y) * xs.extent + x;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (channel + c < images.channels)
          sums[c] +=
              outer * xs.weight(i) * load_float(images.data, images.type, (plane + c) * images.plane() + at);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    if (channel + c < images.channels)
      store_float(p.output, images.type, (plane + c) * p.positions + position, sums[c]);
  }
}

// Joins the four weighted neighbours of a point, of which those outside the plane are zero.
template <class Join>
__device__ float bilinear(const Images& images, int64_t plane, float y, float x, Join join) {
  const int height = images.extents[1], width = images.extents[2];
  if (!(y > -1 && y < height && x > -1 && x < width)) return 0;
  const int top = floorf(y), left = floorf(x);
  const auto corner = [&](int row, int column) {
    if (row < 0 || row >= height || column < 0 || column >= width) return 0.f;
    return (1 - fabsf(y - row)) * (1 - fabsf(x - column)) *
           load_float(images.data, images.type, plane * images.plane() + row * width + column);
  };
  return join(join(corner(top, left), corner(top, left + 1)),
              join(corner(top + 1, left), corner(top + 1, left + 1)));
}

// One side of a bin of RoiAlign.
struct Bin {
  float start, size, samples, extent;

  __device__ Bin(const RoiAlign& p, int64_t box, int axis, int bin, int bins)
      : extent(p.images.extents[2 - axis]) {
    const auto edge = [&](int index) {
      return load_float(p.boxes, p.images.type, 4 * box + index) * p.scale - (p.half_pixel ? 0.5f : 0);
    };
    const float length = edge(axis + 2) - edge(axis);
    size = (p.half_pixel ? length : fmaxf(length, 1)) / bins;
    start = edge(axis) + bin * size;
    samples = p.samples ? p.samples : fmaxf(ceilf(size), 0);
  }

  // Up to a pixel outside, a sample takes the edge. Further out it is -1, which reads zero.
  __device__ float at(int sample) const {
    const float x = start + (sample + 0.5f) * size / samples;
    return x >= -1 && x <= extent ? fminf(fmaxf(x, 0), extent - 1) : -1;
  }
};

__global__ void region_kernel(const __grid_constant__ RoiAlign p) {
  const int64_t item = thread_item(), line = item / p.columns, plane = line / p.rows,
                box = plane / p.images.channels;
  await_previous();
  if (box >= p.count) return;
  const int64_t image = p.owners[box];
  if (image < 0 || image >= p.images.batch) return report(p.fault, Fault::index_out_of_range, image);
  const Bin ys(p, box, 1, line % p.rows, p.rows), xs(p, box, 0, item % p.columns, p.columns);
  if (!p.samples && (ys.samples > 4 * ys.extent + 64 || xs.samples > 4 * xs.extent + 64))
    return report(p.fault, Fault::index_out_of_range, fmaxf(ys.samples, xs.samples));

  const auto join = [&](float a, float b) { return p.maximum ? fmaxf(a, b) : a + b; };
  const float count = ys.samples * xs.samples;
  float result = p.maximum && count > 0 ? -INFINITY : 0;
#pragma unroll 1
  for (int y = 0; y < ys.samples; ++y) {
#pragma unroll 1
    for (int x = 0; x < xs.samples; ++x)
      result = join(result,
                    bilinear(p.images, plane + (image - box) * p.images.channels, ys.at(y), xs.at(x), join));
  }
  store_float(p.output, p.images.type, item, p.maximum ? result : result / fmaxf(count, 1));
}

// A thread takes all taps of one position in one plane.
__global__ void patch_kernel(const __grid_constant__ Patches p) {
  const Window::Axis &high = p.window.axes[1], &wide = p.window.axes[2];
  const int64_t positions = int64_t{high.output} * wide.output, taps = int64_t{high.kernel} * wide.kernel;
  const int64_t plane = thread_item() / positions, position = thread_item() % positions;
  const int64_t group = plane / (p.images.channels / p.groups);
  const int top = position / wide.output * high.stride - high.before,
            left = position % wide.output * wide.stride - wide.before;
  const DType type = p.images.type;
  await_previous();
  if (plane >= p.images.batch * p.images.channels) return;
#pragma unroll 1
  for (int row = 0; row < high.kernel; ++row) {
#pragma unroll 1
    for (int column = 0; column < wide.kernel; ++column) {
      const int64_t tap = int64_t{row} * wide.kernel + column, at = (group * taps + tap) * positions;
      const float y = top + row * high.dilation + load_float(p.offsets, type, 2 * at + position);
      const float x =
          left + column * wide.dilation + load_float(p.offsets, type, 2 * at + positions + position);
      const float value = bilinear(p.images, plane, y, x, [](float a, float b) { return a + b; });
      store_float(p.output, type, (plane * taps + tap) * positions + position,
                  p.mask ? value * load_float(p.mask, type, at + position) : value);
    }
  }
}

}  // namespace

void sample_grid(const GridSample& p, Stream stream) {
  launch(grid_kernel, thread_per_item(p.images.batch * ceil_div(p.images.channels, kChannels) * p.positions),
         stream, p);
}

void align_regions(const RoiAlign& p, Stream stream) {
  launch(region_kernel, thread_per_item(p.count * p.images.channels * p.rows * p.columns), stream, p);
}

void gather_patches(const Patches& p, Stream stream) {
  const int64_t planes = p.images.batch * p.images.channels;
  launch(patch_kernel, thread_per_item(planes * p.window.axes[1].output * p.window.axes[2].output), stream,
         p);
}

}  // namespace spillway::cuda
