#include "cpu/streams.h"

#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/split.h"

namespace spillway::cpu {

void run(const StreamUpdate& p, Parallel& parallel) {
  const Kernels& isa = kernels();
  const int all = p.streams * p.width;
  for_each_row(parallel, p.rows, int64_t{4 + p.streams} * all, [&](int64_t row) {
    const auto residual = [&](int stream) {
      return p.residual + (p.residual_by_stream ? row * p.streams + stream : row) * p.width;
    };
    for (int to = 0; to < p.streams; ++to) {
      float* const sum = p.sum + row * all + to * p.width;
      if (!p.weights) {
        std::copy_n(residual(to), p.width, sum);
        continue;
      }
      const float* const weights = p.weights + row * count_stream_weights(p.streams) + to;
      std::fill_n(sum, p.width, 0.f);
      for (int from = 0; from < p.streams; ++from)
        isa.add_scaled(residual(from), weights[(1 + from) * p.streams], p.width, sum);
      for (const void* branch : {p.branch, p.second}) {
        if (branch) isa.add_scaled(floats(branch) + row * p.width, *weights, p.width, sum);
      }
    }
    const float* const sums = p.sum + row * all;
    const float factor = 1 / std::sqrt(sum_of_squares(sums, all) / static_cast<float>(all) + p.epsilon);
    float* const normalized = static_cast<float*>(p.normalized) + row * all;
    for (int i = 0; i < all; ++i) normalized[i] = sums[i] * factor;
  });
}

void run(const StreamCollapse& p, Parallel& parallel) {
  const Kernels& isa = kernels();
  for_each_row(parallel, p.rows, int64_t{4 + p.streams} * p.width, [&](int64_t row) {
    float* const sum = p.sum + row * p.width;
    std::fill_n(sum, p.width, 0.f);
    for (int stream = 0; stream < p.streams; ++stream)
      isa.add_scaled(p.input + (row * p.streams + stream) * p.width, p.weight_in_sum(row, stream), p.width,
                     sum);
    normalize(sum, p.norm, p.width, p.epsilon, static_cast<float*>(p.normalized) + row * p.width);
    if (p.has_weights()) p.find_weights(row, p.streams);
  });
}

}  // namespace spillway::cpu
