#include "formats/slot.h"

namespace spillway {

SlotLayout::SlotLayout(const ExpertLayer& layer) {
  for (Projection projection : {kGate, kUp, kDown}) {
    const Bank& bank = layer.banks[projection];
    for (Part part : {kCodes, kScales, kZeros}) {
      const int64_t size = bank.planes[part].expert_bytes;
      if (size == 0) continue;
      Strip strip{projection, part, 0, bytes, size, 0};
      if (part == kCodes) {
        strip.row_bytes = bank.step * bank.row_bytes();
        strip.bytes = bank.rows * strip.row_bytes;  // where the up's rows follow the gate's, each has a strip
      } else if (part == kScales && bank.scaling.row_shift == 0) {
        strip.row_bytes = int64_t{bank.step} * bank.scaling.blocks * size_of(bank.scaling.type);
      }
      if (bank.first == 0) {
        offsets[projection][part] = bytes;
        bytes = round_up(bytes + size, kAlignment);
      } else {
        offsets[projection][part] = offsets[kGate][part];
        if (strip.bytes == size) continue;
        strip.start = size - strip.bytes;
        strip.offset = offsets[kGate][part] + strip.start;
      }
      strips[strip_count++] = strip;
    }
  }
}

ExpertWeights SlotLayout::weights_in(const uint8_t* slot) const {
  return ExpertWeights::from(
      [&](Projection projection, Part part) { return slot + offsets[projection][part]; });
}

}  // namespace spillway
