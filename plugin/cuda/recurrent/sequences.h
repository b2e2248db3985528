// How the tokens of a stateful operator divide into sequences.
#pragma once

#include "cuda/runtime/runtime.h"
#include "problems/recurrent.h"

namespace spillway::cuda {

inline constexpr int kMaxSequences = 1 << 14, kMaxSequenceTokens = 1 << 22;  // in one call

struct Sequences {
  const int32_t* starts;  // [count + 1], on the device; or null where all are `length` long
  int count, length;
  int tokens;  // of all together
  Fault* fault;
};

inline Sequences sequences_of(const RaggedBatch& batch) {
  return {.starts = batch.starts, .count = batch.sequences, .tokens = batch.tokens, .fault = batch.fault};
}

}  // namespace spillway::cuda
