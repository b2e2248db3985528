// Linear attention: the recurrence of GatedDeltaNet, LinearAttention and Mamba-2.
#pragma once

#include "base/dtype.h"
#include "cuda/recurrent/sequences.h"

namespace spillway::cuda {

// For each token and head, with a state S of [key_size, value_size]:
//   S *= exp(decay);  delta = beta * (value - S' key);  S += key delta';  output = scale * S' query.
// Without `beta`, delta is the value, or in Mamba-2 the value times the time step.
struct Recurrence {
  // [tokens, heads, size]. Neighbouring heads of the state share a query or key head where those are fewer.
  struct Operand {
    const void* data;
    int heads, stride;  // the stride is from token to token
  };

  struct Gates {
    enum Activation { none, softplus, sigmoid };

    const void* decay;  // [tokens, heads] or [tokens, heads, key_size]; or null
    const void* beta;   // [tokens, heads] or [tokens]; or null
    DType type;
    bool decay_by_key, bias_by_key, beta_by_head, sigmoid_beta;
    // softplus: -exp(a_log) * softplus(decay + bias). sigmoid: bound * sigmoid(exp(a_log) * (decay + bias)).
    Activation activation;
    const float *a_log, *bias;
    float bound;
    int decay_stride, beta_stride;  // from token to token, of gates by head; 0 where they have no gaps
  };

  // Mamba-2, whose B is the key and C the query. In place of its activation, the gates' `decay` gives a time
  // step, max(softplus(decay + bias), least). The decay is rate * step, and the output gains skip * value.
  struct TimeSteps {
    const float *rate, *bias, *skip;  // [heads]; null for the other recurrences
    float least;
  };

  // [sequences, heads, value_size, key_size], or with the last two swapped if `key_major`.
  struct State {
    void* data;  // null reads as zeros, and is not written
    DType type;
    bool key_major;
  };

  // A row for each sequence: `capacity` factors of decay, as many keys, then as many deltas.
  struct Capture {
    float* rows;            // or null
    const int32_t* counts;  // [sequences]
    int capacity;
  };

  Sequences sequences;
  Operand query, key, value;  // the state has the value's heads
  int key_size, value_size;
  DType type;
  bool normalize;  // queries and keys, to length 1
  float scale;
  Gates gates;
  TimeSteps steps;
  State past, present;  // may be one buffer
  int earlier_states;   // before `present` lie those of up to this many earlier tokens; needs equal lengths
  Capture capture;
  void* output;       // [tokens, output_heads(), value_size]
  bool float_output;  // else of `type`

  // If it has data, that is both `past` and `present`, and a sequence's capture follows its state there.
  Slots slots;
  bool tiled;  // head i has the query and the key i % their number, and not its neighbours'
  int shortest = 0, longest = kMaxSequenceTokens;  // a launch leaves out the other sequences

  SPILLWAY_SHARED int output_heads() const { return query.heads > value.heads ? query.heads : value.heads; }
  SPILLWAY_SHARED int decay_width() const { return value.heads * (gates.decay_by_key ? key_size : 1); }
  SPILLWAY_SHARED int captured_width() const {
    return decay_width() + key.heads * key_size + value.heads * value_size;
  }
  SPILLWAY_SHARED int64_t state_elements() const {
    return int64_t{sequences.count} * value.heads * key_size * value_size;
  }
};

int64_t workspace_bytes(const Recurrence& problem);
void recur(const Recurrence& problem, void* workspace, Stream stream);

void run(const SlotDeltaNet& problem, const Scratch& scratch, Stream stream);
void run(const SlotMamba2& problem, const Scratch& scratch, Stream stream);

// decay = scale * softplus(a + bias) and beta = sigmoid(b), all [rows, heads].
struct GateProjection {
  const void *a, *b;
  const float *bias, *scale;  // [heads]
  void *decay, *beta;         // `beta` may be null
  DType type;
  int elements, heads;
};

void activate_gates(const GateProjection& problem, Stream stream);

}  // namespace spillway::cuda
