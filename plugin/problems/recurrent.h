// Recurrent layers on a ragged batch, whose sequences keep their states in slots between runs.
#pragma once

#include "problems/rows.h"

namespace spillway::problems {

inline constexpr int kMaxSpeculation = 8;  // tokens in a capture, and states in a window

inline constexpr int kMaxRecurrentHeads = 1024, kMaxRecurrentKeySize = 256, kMaxRecurrentValueSize = 1024;

// A slot holds a sequence's state and, where there is `tentative`, room to record kMaxSpeculation updates.
// The tokens of a tentative sequence are guesses: their updates are recorded, and the state stays as it was.
// The next run starts by applying as many of them as were right.
// No kernel of the same run may write the three arrays, as they are read early.
struct Slots {
  float* data;     // this layer's part of slot 0; null where states are not in slots
  int64_t stride;  // from slot to slot; a multiple of 4
  int count;
  const int32_t* of_sequence;  // -1 for a sequence without tokens
  const int32_t* tentative;    // 0, or the sequence's number of tokens
  const int32_t* replays;      // how many recorded updates to apply first
};

struct RaggedBatch {
  const int32_t* starts;  // [sequences + 1]: where each begins among the tokens
  int sequences, tokens;
  cuda::Fault* fault;
};

// A depthwise causal convolution whose taps are `dilation` tokens apart, perhaps followed by SiLU. A slot
// holds the inputs that the next token reaches, then the recorded ones.
struct SlotConv {
  RaggedBatch batch;
  Slots slots;
  View input;
  const void *weight, *bias;  // [taps, channels]; [channels] or null
  void* output;               // [tokens, channels]
  DType type;
  int channels, taps, dilation;
  bool silu;

  int history() const { return (taps - 1) * dilation; }
  int64_t slot_floats() const {
    return int64_t{history() + (slots.tentative ? kMaxSpeculation : 0)} * channels;
  }
};

// Gated DeltaNet. For each token and value head, with a state S and with query and key scaled to length 1:
//   S *= exp(-exp(a_log) * softplus(alpha + bias));   delta = sigmoid(beta) * (value - S' key);
//   S += key delta';   output = S' query / sqrt(size).
// In Kimi Delta Attention, each row of S has an alpha and a bias of its own. With a `bound`, the logarithm of
// the decay is bound * sigmoid(exp(a_log) * (alpha + bias)).
// A slot holds the heads' states, in an order of the device's choice, then the recorded updates.
struct SlotDeltaNet {
  RaggedBatch batch;
  Slots slots;
  const void* input;  // [tokens, queries, keys and values]
  View alpha, beta;   // [tokens, decays()], without gaps if `by_key`; [tokens, value_heads]
  const float *a_log, *bias;
  void* output;  // [tokens, value_heads, size]
  DType type;
  int key_heads, value_heads, size;
  bool tiled;  // value head i has key head i % key_heads; else neighbours share one
  bool by_key;
  float bound;  // negative, or 0 for none

  int decays() const { return value_heads * (by_key ? size : 1); }
  int width() const { return (2 * key_heads + value_heads) * size; }
  int64_t state_floats() const { return int64_t{value_heads} * size * size; }
  int update_floats() const { return decays() + (key_heads + value_heads) * size; }  // and keys, deltas
  int64_t slot_floats() const {
    return state_floats() + (slots.tentative ? kMaxSpeculation * update_floats() : 0);
  }
};

// Mamba-2. For each token and head, with a state S of [state_size, head_size]:
//   step = softplus(raw step + bias);   S = exp(rate * step) * S + B (step * x)';   output = S' C + skip * x.
// Neighbouring heads form groups, which share B and C. A slot holds the heads' states, in an order of the
// device's choice, then the recorded updates.
struct SlotMamba2 {
  RaggedBatch batch;
  Slots slots;
  const void* input;                // [tokens, x of each head, B of each group, C of each group]
  View steps;                       // [tokens, heads]
  const float *rate, *bias, *skip;  // [heads]
  void* output;                     // [tokens, heads, head_size]
  DType type;
  int heads, groups, head_size, state_size;

  int inner() const { return heads * head_size; }
  int width() const { return inner() + 2 * groups * state_size; }
  int64_t state_floats() const { return int64_t{inner()} * state_size; }
  int update_floats() const { return heads + groups * state_size + inner(); }  // decays, B, step * x
  int64_t slot_floats() const {
    return state_floats() + (slots.tentative ? kMaxSpeculation * update_floats() : 0);
  }
};

}  // namespace spillway::problems
