// Recurrent layers on a ragged batch, in float32. These throw, before writing anything, if the batch is bad.
#pragma once

#include <vector>

#include "base/parallel.h"
#include "problems/recurrent.h"

namespace spillway::cpu {

struct SlotSequence {
  float* slot;
  int start, length, replays;
  bool tentative;
};

// Checks the slot that a sequence names, and returns its floats.
float* slot_of(const Slots& slots, int sequence);

// Those that have a slot.
std::vector<SlotSequence> read_sequences(const RaggedBatch& batch, const Slots& slots);

void run(const SlotConv& problem, Parallel& parallel);
void run(const SlotDeltaNet& problem, Parallel& parallel);
void run(const SlotMamba2& problem, Parallel& parallel);

}  // namespace spillway::cpu
