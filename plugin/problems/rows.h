// The work on whole rows between a decoder's products.
#pragma once

#include <cmath>

#include "base/dtype.h"
#include "problems/fault.h"

namespace spillway::problems {

// Groups of columns within the rows of a wider matrix, such as the queries within Q, K and V. In elements.
struct View {
  const void* data;  // the first group of the first row; null for none
  int row_step, group_step;

  SPILLWAY_SHARED int64_t operator()(int64_t row, int group) const {
    return row * row_step + group * group_step;
  }
};

// sum = residual * residual_scale + (branch + second * sigmoid(second_gate)) * branch_scale, and its RMS
// norm. With `branch_weight`, the branch first has an RMS norm of its own.
//
// Hyper-connections have several residual streams, each of which is summed and normalized by itself. An
// operand then has a vector for each stream of a row, or one that they all share.
struct ResidualNorm {
  const float *residual, *weight;  // [rows, streams or 1, width] and [streams, width], a multiple of 8
  const void *branch, *second;     // [rows, streams or 1, width] of `branch_type`, or null
  const float* second_gate;        // [rows], or null for a factor of 1
  const float* branch_weight;      // [width] or null
  const float* shares;             // [rows, streams] or null: 2 * sigmoid(share) multiplies `branch_scale`
  float* sum;                      // [rows, streams, width]
  void* normalized;                // the same, of `type`
  DType branch_type, type;
  int rows, streams, width;
  bool residual_by_stream, branch_by_stream;
  float residual_scale, branch_scale, epsilon;
};

// The mean over a row's streams of input * sigmoid(gate).
struct StreamMix {
  const void *input, *gate;  // [rows, streams, width]
  void* output;              // [rows, width]
  DType type;
  int rows, streams, width;
};

// A short causal convolution of each column within blocks of rows. A row adds deltas of its own to the taps:
// output[r, c] = the sum over t of (taps[t, c] + deltas[r, t, c / group_size]) * input[r - t, c].
struct BlockConv {
  const void* input;  // [rows, width]
  View deltas;        // [rows, tap_count, width / group_size]
  const float* taps;  // [tap_count, width]
  void* output;       // like the input
  DType type;
  int rows, width, block, tap_count, group_size;
};

// Each group of the input, through an RMS norm if there is a weight, times the activated gate if there is
// one.
struct NormGate {
  enum class Gate { silu, sigmoid, gelu };

  View input, gate;
  const float* weight;  // [size], [groups, size] or null
  int weight_step;      // from group to group
  void* output;         // [rows, groups, size]
  DType type;
  int rows, groups, size;
  float epsilon;
  Gate activation;
  bool gate_first;  // the norm is of the gated input
  float limit;      // without a norm: the most that the gate, and the input's magnitude, count as
};

// The cosines and the sines by which rotary attention turns each token, times `magnitude`.
struct Rotations {
  const int32_t* positions;   // [tokens]
  const double* frequencies;  // [pairs], in radians a position
  void* output;               // [2, tokens, pairs]
  DType type;
  int tokens, pairs;
  float magnitude;
};

// How a head rotates by the output of Rotations.
struct Turn {
  const void* table;
  int tokens, pairs;  // no pairs for no rotation
  int offset;         // into the head
  bool interleaved;   // neighbours rotate together; else element i with element i + pairs

  // The table has elements of type T. A `direction` of -1 turns back.
  template <class T, class Element>
  SPILLWAY_SHARED void apply(int64_t token, int pair, Element* head, float direction = 1) const {
    const T* const cosines = static_cast<const T*>(table) + token * pairs;
    const float cosine = cosines[pair], sine = direction * float(cosines[int64_t{tokens} * pairs + pair]);
    Element* const first = head + offset + (interleaved ? 2 * pair : pair);
    Element* const second = first + (interleaved ? 1 : pairs);
    const float x = *first, y = *second;
    *first = x * cosine - y * sine, *second = y * cosine + x * sine;
  }
};

// Turns every head back, in place.
struct TurnBack {
  void* data;  // [turn.tokens, heads, size]
  Turn turn;
  DType type;
  int heads, size;
};

// DeepSeek-V4's routing. An expert weighs sqrt(softplus(logit)), and ranks by that plus its bias. With a
// table in place of the bias, a token takes the experts that its row names.
struct RouteScores {
  const float *logits, *bias;     // [rows, experts] and [experts]
  const int32_t *table, *tokens;  // [vocabulary, top_k] and [rows]
  float *scores, *mixing;         // like the logits
  int rows, experts, vocabulary, top_k;

  SPILLWAY_SHARED void find(int64_t row, int expert) const {
    const int64_t at = row * experts + expert;
    const float weight = sqrtf(fmaxf(logits[at], 0) + log1pf(expf(-fabsf(logits[at]))));
    if (!table) {
      scores[at] = weight + bias[expert], mixing[at] = weight;
      return;
    }
    const bool known = tokens[row] >= 0 && tokens[row] < vocabulary;
    int times = 0;
    for (int rank = 0; known && rank < top_k; ++rank)
      times += table[int64_t{tokens[row]} * top_k + rank] == expert;
    mixing[at] = times * weight;
    scores[at] = times > 0 ? mixing[at] : -1;
  }
};

}  // namespace spillway::problems
