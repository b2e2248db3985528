#include "cuda/norm/norm.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

// Each thread keeps its first kSize columns in registers, so most rows are read once. kPlain leaves out all
// that a decoder's RMS norm does not need.
template <class T, int kSize, bool kPlain>
__global__ void __launch_bounds__(kMaxRowThreads)
    norm_kernel(const __grid_constant__ Norm p, float inverse_width) {
  using Floats = Vector<float, kSize>;
  using Elements = Loaded<T, kSize>;
  const int64_t row = thread_row(), start = row * p.width;
  const unsigned skip_row = static_cast<unsigned>(row) % p.skip_rows;
  const unsigned first = threadIdx.x * kSize, step = blockDim.x * kSize;
  const Norm::Kind kind = kPlain ? Norm::root_mean_square : p.kind;
  const auto at = [](const void* data, int64_t index) {
    return data ? static_cast<const T*>(data) + index : nullptr;
  };
  const T *input = at(p.input, start), *skip = at(p.skip, int64_t{skip_row} * p.width),
          *scale = at(p.scale, 0);
  const T *bias = kPlain ? nullptr : at(p.bias, 0), *shift = kPlain ? nullptr : at(p.shift, 0);
  const T* gate = kPlain ? nullptr : at(p.gate, start);
  // By one row only: many requests for the same line queue up.
  if (row == 0 && scale && first < p.width) prefetch(scale + first);
  await_previous();
  if (row >= p.rows) return;

  if (!kPlain && p.input_lookup.ids) {
    const auto look_up = [&](const void* table, Norm::Lookup lookup, int64_t index) -> const T* {
      const int64_t id = lookup.ids ? lookup.ids[index] : index;
      if (id >= 0 && id < lookup.entries) return at(table, id * p.width);
      if (table) report(p.fault, Fault::index_out_of_range, id);
      return nullptr;
    };
    input = look_up(p.input, p.input_lookup, row);
    skip = look_up(p.skip, p.skip_lookup, skip_row);
    bias = look_up(p.bias, p.bias_lookup, row);
  }

  const auto load = [](const T* data, unsigned column) {
    return data ? Elements(data + column) : Elements{};
  };
  const auto load_sum = [&](unsigned column) {
    const Elements x = load(input, column), y = load(skip, column), z = load(bias, column);
    Floats sum;
    for (int i = 0; i < kSize; ++i) sum.at[i] = x[i] + y[i];
    if (bias) {
      for (int i = 0; i < kSize; ++i) sum.at[i] += z[i];
    }
    return sum;
  };
  Floats sum{};
  Elements scales, shifts, gates;
  const auto load_all = [&](unsigned column) {
    scales = load(scale, column), shifts = load(shift, column), gates = load(gate, column);
    sum = load_sum(column);
  };
  // This thread's part of a sum over the row.
  const auto add_up = [&](auto term) {
    const auto add = [&](const Floats& values) {
      float total = term(values.at[0]);
      for (int i = 1; i < kSize; ++i) total += term(values.at[i]);
      return total;
    };
    float total = first < p.width ? add(sum) : 0;
#pragma unroll 1
    for (unsigned column = first + step; column < p.width; column += step) total += add(load_sum(column));
    return total;
  };

  // The variance comes from differences, so a large mean does not cancel it.
  if (first < p.width) load_all(first);
  const float mean = kind == Norm::centered ? row_sum<0>(add_up([](float x) { return x; })) / p.width : 0;
  const float total = row_sum<1>(kind == Norm::l1 ? add_up([](float x) { return fabsf(x); })
                                                  : add_up([&](float x) { return (x - mean) * (x - mean); }));
  const float factor = kind <= Norm::centered ? rsqrtf(total * inverse_width + p.epsilon)
                       : total == 0           ? 0
                       : kind == Norm::l1     ? 1 / total
                                              : rsqrtf(total);
  if (!kPlain && threadIdx.x == 0) {
    if (p.mean) p.mean[row] = mean;
    if (p.factor) p.factor[row] = factor;
  }

#pragma unroll 1
  for (unsigned column = first; column < p.width; column += step) {
    if (column != first) load_all(column);
    Floats y;
    for (int i = 0; i < kSize; ++i) {
      y.at[i] = (sum.at[i] - mean) * factor * (kPlain || scale ? scales[i] : 1);
      if (shift) y.at[i] += shifts[i];
    }
    if (gate) {
      for (int i = 0; i < kSize; ++i) y.at[i] *= precise_sigmoid(gates[i]) * (p.silu ? gates[i] : 1);
    }
    store_rounded(static_cast<T*>(p.output) + start + column, y);
    if (p.sum) store_rounded(static_cast<T*>(p.sum) + start + column, sum);
  }
}

}  // namespace

void normalize(const Norm& p, Stream stream) {
  if (p.width == 0) return;
  visit_float(p.type, [&]<class T>(T) {
    constexpr int kSize = kVectorBytes / sizeof(T);
    const bool vectors = p.width % kSize == 0 &&
                         vector_aligned(p.input, p.skip, p.bias, p.scale, p.shift, p.gate, p.output, p.sum);
    const bool plain =
        p.kind == Norm::root_mean_square && p.scale && !p.bias && !p.shift && !p.gate && !p.input_lookup.ids;
    launch(!vectors ? norm_kernel<T, 1, false>
           : plain  ? norm_kernel<T, kSize, true>
                    : norm_kernel<T, kSize, false>,
           threads_per_row(p.rows, vectors ? p.width / kSize : p.width), stream, p, 1.f / p.width);
  });
}

}  // namespace spillway::cuda
