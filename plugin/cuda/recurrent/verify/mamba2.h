// A Mamba-2 mixer between its two projections, which keeps its state after each of the last tokens.
#pragma once

#include "base/common.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

// Untyped tensors are bfloat16. A state's snapshots may be its own buffer; only the first `kept()` are
// written.
struct Mamba2 {
  static constexpr int kTaps = 4;

  const void* projection;                // [tokens, width()]: the gate, the channels, the time steps
  const void* history;                   // [slots, channels(), kTaps - 1]
  const float* state;                    // [slots, heads, state_size, head_size]
  const void* taps;                      // [channels(), kTaps]
  const void* bias;                      // [channels()]
  const float *step_bias, *rate, *skip;  // [heads]
  const float* scale;                    // [inner()]
  const int32_t* slot;                   // to start from; one that does not exist makes every result NaN
  void* output;                          // [tokens, inner()]
  void* histories;
  float* states;
  void* convolved;  // [tokens, channels()]: x, B, C
  float* readout;   // [tokens, inner()]
  int tokens, slots, heads, groups, head_size, state_size;
  float least_step, epsilon;

  SPILLWAY_SHARED int inner() const { return heads * head_size; }
  SPILLWAY_SHARED int channels() const { return inner() + 2 * groups * state_size; }
  SPILLWAY_SHARED int width() const { return inner() + channels() + heads; }
  SPILLWAY_SHARED int64_t state_floats() const { return int64_t{inner()} * state_size; }
  SPILLWAY_SHARED int kept() const { return tokens < slots ? tokens : slots; }
};

void mix_mamba2(const Mamba2& problem, const Scratch& scratch, Stream stream);

}  // namespace spillway::cuda
