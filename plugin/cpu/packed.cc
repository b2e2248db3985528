#include "cpu/packed.h"

#include <numeric>

#include "cpu/kernels.h"
#include "cpu/staging.h"

namespace spillway::cpu {

void gather(const Matrix& table, const void* indices, DType index_type, int64_t count, void* output,
            DType output_type, Parallel& parallel) {
  const Kernels& isa = kernels();
  for_each_row(parallel, count, table.columns, [&](int64_t i) {
    const int64_t index = index_type == DType::i32 ? static_cast<const int32_t*>(indices)[i]
                                                   : static_cast<const int64_t*>(indices)[i];
    const int row = index >= 0 && index < table.rows ? static_cast<int>(index) : 0;
    for (int k = 0; k < table.columns; k += kChunk) {
      float values[kChunk];
      const int columns = std::min(kChunk, table.columns - k);
      isa.decode(table, row, k, values);
      from_float(values, columns, output_type,
                 static_cast<uint8_t*>(output) + (i * table.columns + k) * size_of(output_type));
    }
  });
}

void gather(const QuantizedGather& problem, Parallel& parallel) {
  for_each_row(parallel, ceil_div(problem.output_size, kChunk), 64 * kChunk, [&](int64_t chunk) {
    float values[kChunk];
    const int64_t first = chunk * kChunk, count = std::min<int64_t>(kChunk, problem.output_size - first);
    for (int i = 0; i < count; ++i) values[i] = problem[first + i];
    from_float(values, count, problem.type,
               static_cast<uint8_t*>(problem.output) + first * size_of(problem.type));
  });
}

void matmul(const Bank& weights, const void* input, void* output, DType type, int rows,
            const Activation& activation, Precision precision, Parallel& parallel) {
  // The matrix runs as the gate of a single expert that every row chose.
  ExpertLayer layer{.experts = 1, .activation = type == DType::f32 ? activation : Activation{}};
  layer.banks[kGate] = weights;

  thread_local FloatBuffer inputs, outputs;
  thread_local std::vector<int> routes;
  const Kernels& isa = kernels();
  const int width = weights.rows, wave = wave_rows(int64_t{weights.columns} + (is_half(type) ? width : 0));
  for (int64_t first = 0; first < rows; first += wave) {
    const auto count = static_cast<int>(std::min<int64_t>(wave, rows - first));
    routes.resize(count);
    std::iota(routes.begin(), routes.end(), 0);
    const ExpertTask task{0, layer.weights_of(0), routes};
    float* sums =
        is_half(type) ? outputs.take(int64_t{count} * width) : static_cast<float*>(output) + first * width;
    expand(layer, {&task, 1}, inputs.view(input, type, first, count, weights.columns, parallel), count, width,
           sums, precision, parallel);
    if (!is_half(type)) continue;
    for_each_row(parallel, count, width, [&](int64_t row) {
      float* values = sums + row * width;
      uint16_t* halves = static_cast<uint16_t*>(output) + (first + row) * width;
      isa.shorten(values, width, type, halves);
      if (activation.kind == Activation::Kind::identity) return;
      isa.widen(halves, type, width, values);
      isa.activate(activation, values, nullptr, width, values);
      isa.shorten(values, width, type, halves);
    });
  }
}

void matmul_by_head(const Bank& weights, int heads, const float* input, int input_pitch, float* output,
                    int rows, Precision precision, Parallel& parallel) {
  // Each head of each row is a route to that head's expert.
  ExpertLayer layer{.experts = heads};
  layer.banks[kGate] = weights;

  thread_local FloatBuffer inputs;
  const int wave = wave_rows(int64_t{heads} * weights.columns);
  for (int64_t first = 0; first < rows; first += wave) {
    const auto count = static_cast<int>(std::min<int64_t>(wave, rows - first));
    const float* const from = input + first * heads * input_pitch;
    float* const gapless = inputs.take(int64_t{count} * heads * weights.columns);
    for_each_row(parallel, count * heads, weights.columns, [&](int64_t route) {
      std::copy_n(from + route * input_pitch, weights.columns, gapless + route * weights.columns);
    });
    std::vector<int> routes(count * heads);
    std::vector<ExpertTask> tasks;
    for (int head = 0; head < heads; ++head) {
      const std::span own = std::span(routes).subspan(head * count, count);
      for (int row = 0; row < count; ++row) own[row] = row * heads + head;
      tasks.push_back({head, layer.weights_of(head), own});
    }
    expand(layer, tasks, gapless, count * heads, weights.rows, output + first * heads * weights.rows,
           precision, parallel);
  }
}

}  // namespace spillway::cpu
