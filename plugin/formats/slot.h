// How one expert lies in a cache slot. Slots keep the file's layout, so filling one is a few plain copies.
#pragma once

#include "formats/experts.h"

namespace spillway {

// A run of an expert's bytes that is contiguous in its tensor and in the slot.
struct Strip {
  Projection projection;  // what fused gate and up share is the gate's
  Part part;
  int64_t start, offset,
      bytes;          // where it starts among the expert's bytes in the tensor, and within the slot
  int64_t row_bytes;  // of its leading bytes, how many are for each row; 0 where that is not so

  // What the GPU does without when the CPU computes the first `done` of the projection's `rows`.
  SPILLWAY_SHARED int64_t spared(int done, int rows) const { return done == rows ? bytes : done * row_bytes; }
};

struct SlotLayout {
  static constexpr int kAlignment = 256, kMostStrips = int{kProjections} * kParts;

  Strip strips[kMostStrips] = {};
  int strip_count = 0;
  int64_t offsets[kProjections][kParts] = {};
  int64_t bytes = 0;

  SlotLayout() = default;
  explicit SlotLayout(const ExpertLayer& layer);

  const Strip* begin() const { return strips; }
  const Strip* end() const { return strips + strip_count; }

  ExpertWeights weights_in(const uint8_t* slot) const;
};

}  // namespace spillway
