// Integer weights whose columns are taken in another order.
#pragma once

#include "base/common.h"

namespace spillway {

// Byte `index` of a row whose column j is column order[j] of `row`. Columns from `count` on stay as they are.
SPILLWAY_SHARED uint8_t reordered_byte(const uint8_t* row, const int32_t* order, int count, int bits,
                                       int index) {
  int byte = 0;
  for (int bit = 0; bit < 8; bit += bits) {
    const int column = (index * 8 + bit) / bits, from = (column < count ? order[column] : column) * bits;
    byte |= (row[from / 8] >> from % 8 & ((1 << bits) - 1)) << bit;
  }
  return static_cast<uint8_t>(byte);
}

}  // namespace spillway
