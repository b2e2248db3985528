// What the contracts of the recurrences and the causal convolutions share.
#pragma once

#include "cuda/recurrent/sequences.h"
#include "ops/contract/toolkit.h"

namespace spillway::ops {

cuda::Sequences equal_sequences(int64_t count, int64_t length);
cuda::Sequences ragged_sequences(Context& context, const Tensor& starts, int64_t tokens);

// With `state_window`, a state tensor has a leading axis for the states after each of the last tokens.
struct StateWindow {
  void *past, *present;  // the last slot of each; `past` may be null
  int earlier_states;
};

// Clears the slots that none of `tokens` tokens will fill. The present state is output 1.
StateWindow bind_window(Context& context, int past_input, Shape state, int window, int tokens);

}  // namespace spillway::ops
