// A depthwise convolution along the tokens, which carries its last inputs from call to call.
#pragma once

#include "base/dtype.h"
#include "cuda/recurrent/sequences.h"

namespace spillway::cuda {

inline constexpr int kMaxConvolutionWidth = 1 << 20;  // channels in a row of the input

// Tap j of token t reads position t - (taps - 1 - j) * dilation. Negative positions end the past state.
struct CausalConv {
  // Adds to each of two taps, rounding every step to the tensors' type.
  struct DynamicTaps {
    const void* deltas;  // [tokens, stride]: `groups` for the current token, then for the previous; or null
    const void* mask;    // [tokens], a factor of the previous token's product
    int stride, groups, group_size;
  };

  Sequences sequences;
  DType type;
  int channels, taps, dilation;
  bool silu;
  // [tokens, channels], with the input's rows `input_stride` apart; or else [sequences, channels, length].
  bool channels_last;
  int input_stride;
  const void* input;
  void* output;
  const void *weight, *bias;  // [channels, taps], or the other way round with `slots`; [channels] or null
  DynamicTaps dynamic;

  // [sequences, history, channels], or else [sequences, channels, history]. They may be one buffer.
  bool state_channels_last;
  int history;
  const void* past;  // null reads as zeros
  void* present;
  int earlier_states;  // before `present` lie those of up to this many earlier tokens

  void* capture;                  // [sequences, capacity, channels]: the first inputs, then zeros; or null
  const int32_t* capture_counts;  // [sequences]; null captures all that fit
  int capacity;

  Slots slots;  // if it has data, that is both `past` and `present`
};

void convolve(const CausalConv& problem, Stream stream);
void run(const SlotConv& problem, Stream stream);

}  // namespace spillway::cuda
