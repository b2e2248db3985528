// How one expert lies in a cache slot. Slots keep the file's layout, so filling one is a few plain copies.
#pragma once

#include "formats/experts.h"

namespace spillway {

// A run of an expert's bytes that is contiguous in its tensor and in the slot.
struct Strip {
  Projection projection;  // whose first row starts it. Interleaved gate and up are one strip.
  int rows;
  int64_t row_bytes, offset;  // the offset is within the slot

  SPILLWAY_SHARED int64_t bytes() const { return rows * row_bytes; }
};

struct SlotLayout {
  static constexpr int kAlignment = 256;

  Strip strips[kProjections] = {};
  int strip_count = 0;
  int64_t offsets[kProjections] = {};
  int64_t bytes = 0;

  SlotLayout() = default;

  explicit SlotLayout(const ExpertLayer& layer) {
    const Plane& gate = layer.banks[kGate].codes;
    for (Projection projection : {kGate, kUp, kDown}) {
      const Bank& bank = layer.banks[projection];
      if (bank.rows == 0) continue;
      if (projection == kUp && bank.codes.row_stride > row_bytes(bank.format, bank.columns)) {
        offsets[kUp] = bank.codes.data - gate.data;
        continue;
      }
      offsets[projection] = bytes;
      strips[strip_count] = {projection, bank.rows, bank.codes.row_stride, bytes};
      bytes = round_up(bytes + strips[strip_count++].bytes(), kAlignment);
    }
  }

  const Strip* begin() const { return strips; }
  const Strip* end() const { return strips + strip_count; }

  SPILLWAY_SHARED ExpertWeights weights_in(const uint8_t* slot) const {
    return {{slot + offsets[kGate], slot + offsets[kUp], slot + offsets[kDown]}};
  }
};

}  // namespace spillway
