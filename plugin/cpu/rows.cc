#include "cpu/rows.h"

#include "cpu/kernels.h"
#include "cpu/split.h"

namespace spillway::cpu {

void normalize(const float* from, const float* weight, int size, float epsilon, float* to) {
  const float factor = 1 / std::sqrt(sum_of_squares(from, size) / static_cast<float>(size) + epsilon);
  for (int i = 0; i < size; ++i) to[i] = from[i] * factor * weight[i];
}

void rotate(const float* cosines, const float* sines, int pairs, bool interleaved, float* values) {
  const auto turn = [&](int i, float& x, float& y) {
    const float a = x, b = y;
    x = a * cosines[i] - b * sines[i], y = b * cosines[i] + a * sines[i];
  };
  if (interleaved) {
    for (int i = 0; i < pairs; ++i) turn(i, values[2 * i], values[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; ++i) turn(i, values[i], values[i + pairs]);
  }
}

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
  for_each_row(parallel, int64_t{p.rows} * p.streams, 4 * p.width, [&](int64_t item) {
    const int64_t row = item / p.streams, branch_start = (p.branch_by_stream ? item : row) * p.width;
    const float* const residual = p.residual + (p.residual_by_stream ? item : row) * p.width;
    float* const sum = p.sum + item * p.width;
    float* const normalized = static_cast<float*>(p.normalized) + item * p.width;
    for (int i = 0; i < p.width; ++i) sum[i] = residual[i] * p.residual_scale;

    const float scale = p.branch_scale * (p.shares ? 2 * sigmoid(p.shares[item]) : 1);
    if (p.branch) {
      const float* const branch = floats(p.branch) + branch_start;
      if (p.branch_weight) normalize(branch, p.branch_weight, p.width, p.epsilon, normalized);
      isa.add_scaled(p.branch_weight ? normalized : branch, scale, p.width, sum);
    }
    if (p.second) {
      const float gate = p.second_gate ? sigmoid(p.second_gate[row]) : 1;
      isa.add_scaled(floats(p.second) + branch_start, gate * scale, p.width, sum);
    }
    normalize(sum, p.weight + item % p.streams * p.width, p.width, p.epsilon, normalized);
  });
}

void run(const StreamMix& p, Parallel& parallel) {
  constexpr int kStrip = 256;  // columns
  const Kernels& isa = kernels();
  for_each_row(parallel, p.rows, 8 * int64_t{p.streams} * p.width, [&](int64_t row) {
    float* const output = static_cast<float*>(p.output) + row * p.width;
    std::fill_n(output, p.width, 0.f);
    for (int stream = 0; stream < p.streams; ++stream) {
      for (int first = 0; first < p.width; first += kStrip) {
        const int64_t at = (row * p.streams + stream) * p.width + first;
        const int count = std::min(kStrip, p.width - first);
        float gated[kStrip];
        isa.activate({Activation::Kind::sigmoid}, floats(p.gate) + at, floats(p.input) + at, count, gated);
        isa.add_scaled(gated, 1.f / static_cast<float>(p.streams), count, output + first);
      }
    }
  });
}

void run(const BlockConv& p, Parallel& parallel) {
  const int groups = p.width / p.group_size;
  for_each_row(parallel, p.rows, 2 * int64_t{p.tap_count} * p.width, [&](int64_t row) {
    float* const output = static_cast<float*>(p.output) + row * p.width;
    std::fill_n(output, p.width, 0.f);
    for (int64_t tap = 0; tap < p.tap_count && tap <= row % p.block; ++tap) {
      const float *input = floats(p.input) + (row - tap) * p.width, *taps = p.taps + tap * p.width;
      for (int group = 0; group < groups; ++group) {
        const float delta = floats(p.deltas.data)[p.deltas(row, static_cast<int>(tap)) + group];
        for (int i = group * p.group_size; i < (group + 1) * p.group_size; ++i)
          output[i] += (taps[i] + delta) * input[i];
      }
    }
  });
}

void run(const NormGate& p, Parallel& parallel) {
  const Kernels& isa = kernels();
  const Activation activation{.kind = p.activation == NormGate::Gate::silu   ? Activation::Kind::silu
                                      : p.activation == NormGate::Gate::gelu ? Activation::Kind::gelu
                                                                             : Activation::Kind::sigmoid,
                              .limit = p.limit};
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

void run(const TurnBack& p, Parallel& parallel) {
  for_each_row(parallel, int64_t{p.turn.tokens} * p.heads, 8 * p.turn.pairs, [&](int64_t head) {
    for (int pair = 0; pair < p.turn.pairs; ++pair)
      p.turn.apply<float>(head / p.heads, pair, static_cast<float*>(p.data) + head * p.size, -1);
  });
}

void run(const RouteScores& p, Parallel& parallel) {
  for_each_row(parallel, p.rows, 64 * p.experts, [&](int64_t row) {
    for (int expert = 0; expert < p.experts; ++expert) p.find(row, expert);
  });
}

}  // namespace spillway::cpu
