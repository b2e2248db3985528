#include "cuda/attention/rotary.h"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kPairs = 4;  // of a thread, where the sizes and addresses allow

__device__ int section_of(const Rotation& p, int pair) {
  const auto [stride, second, third, alternate] = p.sections;
  if (!alternate) return (pair >= p.pairs - second - third) + (pair >= p.pairs - third);
  const int turn = pair % 3;
  return pair / 3 < (turn == 1 ? second : third) ? turn : 0;
}

// A thread takes kSize pairs at a time, as two vectors. Past the rotated part, a pair is two neighbours.
template <class T, class Table, int kSize, bool kNormalize>
__global__ void __launch_bounds__(kMaxRowThreads)
    rotary_kernel(const __grid_constant__ Rotation p, const __grid_constant__ HeadNorm norm) {
  using Floats = Vector<float, kSize>;
  const int64_t row = thread_row();
  const unsigned run = p.heads_first ? p.sequence : 1;
  const unsigned token = unsigned(row) / run / p.heads * run + unsigned(row) % run;
  const int64_t offset = p.counted ? token % p.sequence : 0;
  const T* input = static_cast<const T*>(p.input) + row * p.pitch;
  const int first = threadIdx.x * kSize, step = blockDim.x * kSize;
  await_previous();
  if (row >= p.rows) return;

  uint64_t positions[3];
  for (int i = 0; i < 3; ++i) {
    positions[i] = p.positions ? p.positions[p.counted ? 0 : i * p.sections.stride + token] : token;
  }
  float factor = 1;
  if constexpr (kNormalize) {
    float squares = 0;
    for (int column = first; column < p.width; column += step) {
      for (const float x : load_vector<kSize>(input + column).at) squares += x * x;
    }
    factor = rsqrtf(row_sum(squares) / p.width + norm.epsilon);
  }
  for (uint64_t& position : positions) {
    position += offset;
    if (position >= p.table_rows) return report(p.fault, Fault::position, position);
  }

  const auto load = [&](int column) {
    Floats values{};
    if (kSize == 1 && column == p.width) return values;
    const auto elements = load_vector<kSize>(input + column);
    for (int i = 0; i < kSize; ++i) values.at[i] = elements.at[i];
    if constexpr (kNormalize) {
      const Floats scale = load_vector<kSize>(norm.scale + column);
      for (int i = 0; i < kSize; ++i) {
        values.at[i] = values.at[i] * factor * scale.at[i];
        if (norm.round_norm) values.at[i] = round_to<__nv_bfloat16>(values.at[i]);
      }
      if (norm.normalized) store_vector(norm.normalized + row * p.width + column, values);
    }
    return values;
  };
  const auto store = [&](int column, const Floats& values) {
    if (kSize == 1 && column == p.width) return;
    const int64_t at = row * p.width + column;
    if (!kNormalize) return store_rounded(static_cast<T*>(p.output) + at, values);
    if (norm.output_type == DType::f16) return store_rounded(static_cast<__half*>(p.output) + at, values);
    store_rounded(static_cast<__nv_bfloat16*>(p.output) + at, values);
  };

#pragma unroll 1
  for (int pair = first; 2 * pair < p.width; pair += step) {
    const bool rotated = pair < p.pairs, neighbours = p.interleaved || !rotated;
    const int columns[2] = {neighbours ? 2 * pair : pair, neighbours ? 2 * pair + kSize : p.pairs + pair};
    Table cosines[kSize], sines[kSize];
    for (int i = 0; i < kSize && rotated; ++i) {
      const int section = p.sections.stride ? section_of(p, pair + i) : 0;
      const uint64_t position = section == 0 ? positions[0] : section == 1 ? positions[1] : positions[2];
      cosines[i] = static_cast<const Table*>(p.cosines)[position * p.pairs + pair + i];
      sines[i] = static_cast<const Table*>(p.sines)[position * p.pairs + pair + i];
    }
    Floats x[2] = {load(columns[0]), load(columns[1])};
    const auto turn = [&](int i, float& real, float& imaginary) {
      const float cosine = float(cosines[i]) * p.scale, sine = float(sines[i]) * p.scale;
      const auto by_sine = [&](float value) {
        return kNormalize && norm.round_product ? round_to<__nv_bfloat16>(value * sine) : value * sine;
      };
      const float turned = fmaf(real, cosine, -by_sine(imaginary));
      imaginary = fmaf(imaginary, cosine, by_sine(real));
      real = turned;
    };
    const auto element = [&](int i) -> float& { return x[i / kSize].at[i % kSize]; };
    if (!neighbours) {
      for (int i = 0; i < kSize; ++i) turn(i, element(i), element(kSize + i));
    } else if (rotated) {
      for (int i = 0; i < kSize; ++i) turn(i, element(2 * i), element(2 * i + 1));
    }
    store(columns[0], x[0]);
    store(columns[1], x[1]);
  }
}

template <class T, class Table, bool kNormalize>
void launch_rotary(const Rotation& p, const HeadNorm& norm, Stream stream) {
  const bool vectors = p.width % (2 * kPairs) == 0 && p.pairs % kPairs == 0 && p.pitch % kPairs == 0 &&
                       vector_aligned(p.input, p.output, norm.scale, norm.normalized);
  launch(vectors ? rotary_kernel<T, Table, kPairs, kNormalize> : rotary_kernel<T, Table, 1, kNormalize>,
         threads_per_row(p.rows, ceil_div(p.width, vectors ? 2 * kPairs : 2)), stream, p, norm);
}

}  // namespace

void rotate(const Rotation& p, Stream stream) {
  visit_float(p.type, [&]<class T>(T) { launch_rotary<T, T, false>(p, {}, stream); });
}

void normalize_and_rotate(const Rotation& p, const HeadNorm& norm, Stream stream) {
  visit_half(p.type, [&]<class T>(T) {
    if (norm.table_type == DType::f32) return launch_rotary<T, float, true>(p, norm, stream);
    launch_rotary<T, __nv_bfloat16, true>(p, norm, stream);
  });
}

}  // namespace spillway::cuda
