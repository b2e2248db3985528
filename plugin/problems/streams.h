// Hyper-connections that a Sinkhorn iteration constrains. A row has several residual streams. A layer reads a
// weighted sum of them, and afterwards they are mixed with each other and take shares of its result.
#pragma once

#include "problems/rows.h"

namespace spillway::problems {

inline constexpr int kMaxMixedStreams = 8;

// A row's `weights` are the streams' shares, and then the matrix that mixes them, as [from, to].
SPILLWAY_SHARED int count_stream_weights(int streams) { return streams * (1 + streams); }

// sum[to] = shares[to] * (branch + second) + the sum of matrix[from, to] * residual[from].
// `normalized` is the RMS norm of a row's streams together.
struct StreamUpdate {
  const float* residual;        // [rows, streams or 1, width], a multiple of 8
  const float* weights;         // null to leave the streams as they are
  const void *branch, *second;  // [rows, width] of `branch_type`; the second may be null
  float* sum;                   // [rows, streams, width]
  void* normalized;             // the same, of `type`
  DType branch_type, type;
  int rows, streams, width;
  bool residual_by_stream;
  float epsilon;
};

// The weighted sum of a row's streams, and its RMS norm; and the weights for the next update.
// A row of `logits` has one for each stream, and if it is longer, one for each of those weights.
struct StreamCollapse {
  const float* input;          // [rows, streams, width]
  const float* logits;         // [rows, logit_count], or null for the streams' mean
  const float *scales, *bias;  // one for each kind of logit; [logit_count]
  const float* norm;           // [width]
  float* sum;                  // [rows, width]
  void* normalized;            // the same, of `type`
  float* weights;
  DType type;
  int rows, streams, width, logit_count;
  int iterations;
  float floor, epsilon;  // the first is added to weights and their sums, and the second is the norm's

  SPILLWAY_SHARED bool has_weights() const { return logit_count > streams; }

  SPILLWAY_SHARED float weight_in_sum(int64_t row, int stream) const {
    return logits ? share(row, 0, stream) + floor : 1.f / streams;
  }

  // `count` is the number of streams. Where that is a constant, the matrix stays in registers.
  SPILLWAY_SHARED void find_weights(int64_t row, int count) const {
    float matrix[kMaxMixedStreams][kMaxMixedStreams];
    for (int from = 0; from < count; ++from) {
      float *const line = matrix[from], peak = -INFINITY, total = 0;
      for (int to = 0; to < count; ++to) peak = fmaxf(peak, line[to] = logit(row, 2, from * count + to));
      for (int to = 0; to < count; ++to) total += line[to] = expf(line[to] - peak);
      for (int to = 0; to < count; ++to) line[to] = line[to] / total + floor;
    }
    for (int i = 0; i < iterations; ++i) {
      if (i > 0) balance(matrix, count, false);
      balance(matrix, count, true);
    }
    float* const result = weights + row * count_stream_weights(count);
    for (int from = 0; from < count; ++from) {
      result[from] = 2 * share(row, 1, from);
      for (int to = 0; to < count; ++to) result[(1 + from) * count + to] = matrix[from][to];
    }
  }

 private:
  SPILLWAY_SHARED float logit(int64_t row, int kind, int index) const {
    const int at = kind * streams + index;
    return logits[row * logit_count + at] * scales[kind] + bias[at];
  }

  SPILLWAY_SHARED float share(int64_t row, int kind, int stream) const {
    return 1 / (1 + expf(-logit(row, kind, stream)));
  }

  // Makes each row, or each column, sum to 1.
  SPILLWAY_SHARED void balance(float (&matrix)[kMaxMixedStreams][kMaxMixedStreams], int count,
                               bool columns) const {
    for (int i = 0; i < count; ++i) {
      float total = floor;
      for (int j = 0; j < count; ++j) total += columns ? matrix[j][i] : matrix[i][j];
      const float factor = 1 / total;
      for (int j = 0; j < count; ++j) (columns ? matrix[j][i] : matrix[i][j]) *= factor;
    }
  }
};

}  // namespace spillway::problems
