// How the tokens of a stateful operator divide into sequences.
#pragma once

#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

inline constexpr int kMaxSequences = 1 << 14, kMaxSequenceTokens = 1 << 22;  // in one call
inline constexpr int kMaxSpeculation = 8;  // tokens in a capture, and states in a window

struct Sequences {
  const int32_t* starts;  // [count + 1], on the device; or null where all are `length` long
  int count, length;
  int tokens;  // of all together
  Fault* fault;
};

}  // namespace spillway::cuda
