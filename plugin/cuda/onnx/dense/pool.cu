#include "cuda/onnx/dense/pool.h"
#include "cuda/onnx/dense/row_max.cuh"

namespace spillway::cuda {
namespace {

using Kind = Pooling::Kind;

// The taps of a window that fall into [least, most), as coordinates from `first` to before `end`.
struct Taps {
  int first, end, count;

  __device__ Taps(const Window::Axis& axis, int position, int least, int most) {
    const int start = position * axis.stride - axis.before;
    const auto steps = [&](int distance) {
      return axis.dilation == 1 ? distance : ceil_div(distance, axis.dilation);
    };
    const int skipped = steps(max(least - start, 0));
    count = max(min(axis.kernel, steps(max(most - start, 0))) - skipped, 0);
    first = start + skipped * axis.dilation, end = first + count * axis.dilation;
  }
};

__device__ __noinline__ float raise(float x, float power) {
  return power == 2 ? x * x : power == 1 ? fabsf(x) : powf(fabsf(x), power);
}

template <class T, bool kMaximum>
__global__ void pool_kernel(const Pooling p, const Window window) {
  const auto& [deep, high, wide] = window.axes;
  const int outputs = deep.output * high.output * wide.output, inputs = deep.input * high.input * wide.input;
  const int64_t item = thread_item(), plane = item / outputs;
  const unsigned position = item - plane * outputs, line = position / wide.output;
  const int ox = position - line * wide.output, oz = deep.output == 1 ? 0 : line / high.output;
  const int oy = line - oz * high.output;
  const Taps zs(deep, oz, 0, deep.input), ys(high, oy, 0, high.input), xs(wide, ox, 0, wide.input);
  const T* input = static_cast<const T*>(p.input) + plane * inputs;
  await_previous();
  if (plane >= p.planes) return;

  float result = kMaximum ? -INFINITY : 0;
  int chosen = -1;
#pragma unroll 1
  for (int z = zs.first; z < zs.end; z += deep.dilation) {
#pragma unroll 1
    for (int y = ys.first; y < ys.end; y += high.dilation) {
      const int start = (z * high.input + y) * wide.input + xs.first;
#pragma unroll 3
      for (int i = 0; i < xs.count; ++i) {
        const int at = start + i * wide.dilation;
        const float value = input[at];
        if (!kMaximum) {
          result += p.kind == Kind::norm ? raise(value, p.power) : value;
        } else if (value > result || chosen < 0 || isnan(value)) {
          result = value, chosen = at;
        }
      }
    }
  }

  if (kMaximum) {
    if (p.indices) {
      const int row = chosen / wide.input;
      if (p.indices_by_column && chosen >= 0)
        chosen = (chosen % wide.input * high.input + row % high.input) * deep.input + row / high.input;
      p.indices[item] = plane * inputs + chosen;
    }
  } else if (p.kind == Kind::norm) {
    result = raise(result, 1 / p.power);
  } else if (p.kind == Kind::mean) {
    result /= max(zs.count * ys.count * xs.count, 1);
  } else {
    const auto padded = [](const Window::Axis& axis, int at) {
      return float(Taps(axis, at, -axis.before, axis.input + axis.after).count);
    };
    result /= padded(deep, oz) * padded(high, oy) * padded(wide, ox);
  }
  static_cast<T*>(p.output)[item] = T(result);
}

template <class T>
__global__ void whole_kernel(const Pooling p, int64_t size) {
  const int64_t plane = thread_row();
  await_previous();
  if (plane >= p.planes) return;
  const T* input = static_cast<const T*>(p.input) + plane * size;
  float sum = 0, largest = -INFINITY;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < size; i += blockDim.x) {
    const float value = input[i];
    largest = fmaxf(largest, value);
    // For the maximum, the sum only carries a NaN.
    sum += p.kind == Kind::norm ? raise(value, p.power) : p.kind == Kind::maximum ? fabsf(value) : value;
  }
  sum = row_sum(sum);
  if (p.kind == Kind::maximum) largest = row_max(largest);
  if (threadIdx.x > 0) return;
  static_cast<T*>(p.output)[plane] = p.kind == Kind::norm      ? raise(sum, 1 / p.power)
                                     : p.kind != Kind::maximum ? sum / size
                                     : isnan(sum)              ? sum
                                                               : largest;
}

}  // namespace

void pool(const Pooling& p, const Window& window, Stream stream) {
  int64_t count = p.planes;
  for (const Window::Axis& axis : window.axes) count *= axis.output;
  const auto with = [&](auto kernel) { launch(kernel, thread_per_item(count), stream, p, window); };
  if (p.type == DType::i8) return with(pool_kernel<int8_t, true>);
  if (p.type == DType::u8) return with(pool_kernel<uint8_t, true>);
  visit_float(p.type, [&]<class T>(T) {
    with(p.kind == Kind::maximum ? pool_kernel<T, true> : pool_kernel<T, false>);
  });
}

void pool_whole_planes(const Pooling& p, int64_t size, Stream stream) {
  visit_float(p.type, [&]<class T>(T) {
    launch(whole_kernel<T>, threads_per_row(p.planes, ceil_div(size, 8)), stream, p, size);
  });
}

}  // namespace spillway::cuda
