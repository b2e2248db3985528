#include "cpu/rows.h"

#include "cpu/kernels.h"
#include "cpu/split.h"

namespace spillway::cpu {
namespace {

const float* floats(const void* data) { return static_cast<const float*>(data); }

void normalize(const float* from, const float* weight, int size, float epsilon, float* to) {
  const float factor = 1 / std::sqrt(sum_of_squares(from, size) / static_cast<float>(size) + epsilon);
  for (int i = 0; i < size; ++i) to[i] = from[i] * factor * weight[i];
}

}  // namespace

// Several running sums, which the compiler keeps in vectors.
float sum_of_squares(const float* values, int count) {
  constexpr int kSums = 16;
  float sums[kSums] = {}, total = 0;
  int i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int j = 0; j < kSums; ++j) sums[j] += values[i + j] * values[i + j];
  }
  for (; i < count; ++i) total += values[i] * values[i];
  for (const float sum : sums) total += sum;
  return total;
}

void run(const ResidualNorm& p, Parallel& parallel) {
  const Kernels& isa = kernels();
  for_each_row(parallel, p.rows, 4 * p.width, [&](int64_t row) {
    const int64_t start = row * p.width;
    float* const sum = p.sum + start;
    for (int i = 0; i < p.width; ++i) sum[i] = p.residual[start + i] * p.residual_scale;
    float* const normalized = static_cast<float*>(p.normalized) + start;
    if (p.branch_weight) normalize(floats(p.branch) + start, p.branch_weight, p.width, p.epsilon, normalized);
    if (p.branch)
      isa.add_scaled(p.branch_weight ? normalized : floats(p.branch) + start, p.branch_scale, p.width, sum);
    if (p.second) {
      const float share = p.second_gate ? sigmoid(p.second_gate[row]) : 1;
      isa.add_scaled(floats(p.second) + start, share * p.branch_scale, p.width, sum);
    }
    normalize(sum, p.weight, p.width, p.epsilon, normalized);
  });
}

void run(const NormGate& p, Parallel& parallel) {
  const Kernels& isa = kernels();
  const Activation activation{p.activation == NormGate::Gate::silu   ? Activation::Kind::silu
                              : p.activation == NormGate::Gate::gelu ? Activation::Kind::gelu
                                                                     : Activation::Kind::sigmoid};
  for_each_row(parallel, int64_t{p.rows} * p.groups, 8 * p.size, [&](int64_t item) {
    const int64_t row = item / p.groups;
    const auto group = static_cast<int>(item % p.groups);
    const float* input = floats(p.input.data) + p.input(row, group);
    float* const output = static_cast<float*>(p.output) + item * p.size;
    const auto apply_gate = [&] {
      isa.activate(activation, floats(p.gate.data) + p.gate(row, group), input, p.size, output);
      input = output;
    };
    if (p.gate_first) apply_gate();
    if (p.weight) {
      normalize(input, p.weight + group * p.weight_step, p.size, p.epsilon, output);
      input = output;
    }
    if (p.gate.data && !p.gate_first) apply_gate();
  });
}

void run(const Rotations& p, Parallel& parallel) {
  float* const cosines = static_cast<float*>(p.output);
  float* const sines = cosines + int64_t{p.tokens} * p.pairs;
  for_each_row(parallel, p.tokens, 64 * p.pairs, [&](int64_t token) {
    for (int i = 0; i < p.pairs; ++i) {
      const double angle = p.positions[token] * p.frequencies[i];
      cosines[token * p.pairs + i] = static_cast<float>(std::cos(angle) * p.magnitude);
      sines[token * p.pairs + i] = static_cast<float>(std::sin(angle) * p.magnitude);
    }
  });
}

}  // namespace spillway::cpu
