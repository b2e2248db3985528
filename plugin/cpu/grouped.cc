#include "cpu/grouped.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "cpu/convert.h"

namespace spillway::cpu {
namespace {

constexpr int kElements = problems::GroupedRows::kGroup;

}  // namespace

void store_grouped(problems::GroupedRows rows, const float* values, int size, void* row) {
  auto* const bytes = static_cast<uint8_t*>(row);
  const auto largest = float(rows.largest_code());
  for (int first = 0; first < size; first += kElements) {
    const auto [low, high] = std::ranges::minmax(std::span(values + first, kElements));
    uint16_t pair[2];
    const auto rounded = [](float value, uint16_t& half) {
      from_float(&value, 1, DType::f16, &half);
      return f16_to_float(half);
    };
    const float least = rounded(low, pair[1]), step = rounded(std::max(high - least, 0.f) / largest, pair[0]);
    std::memcpy(bytes + rows.pair_offset(size, first), pair, sizeof pair);
    for (int i = first; i < first + kElements; ++i) {
      const float nearest = step > 0 ? std::nearbyint((values[i] - least) / step) : 0;
      const int code = nearest > 0 ? int(std::min(nearest, largest)) : 0;
      uint8_t& byte = bytes[rows.code_offset(i)];
      byte = rows.bits == 4 && i % 2 ? byte | code << 4 : code;
    }
  }
}

// The compiler vectorizes the loops over a group.
void load_grouped(problems::GroupedRows rows, const void* row, int size, float* __restrict values) {
  const auto* const bytes = static_cast<const uint8_t*>(row);
  for (int first = 0; first < size; first += kElements, values += kElements) {
    uint16_t pair[2];
    std::memcpy(pair, bytes + rows.pair_offset(size, first), sizeof pair);
    const float step = f16_to_float(pair[0]), least = f16_to_float(pair[1]);
    const uint8_t* const codes = bytes + rows.code_offset(first);
    if (rows.bits == 8) {
      for (int i = 0; i < kElements; ++i) values[i] = least + codes[i] * step;
    } else {
      for (int i = 0; i < kElements / 2; ++i) {
        values[2 * i] = least + (codes[i] & 15) * step;
        values[2 * i + 1] = least + (codes[i] >> 4) * step;
      }
    }
  }
}

}  // namespace spillway::cpu
