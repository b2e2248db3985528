#include "formats/matrix.h"

#include <cmath>

namespace spillway {

std::optional<int64_t> find_damaged_block(const Matrix& matrix) {
  return visit(matrix.format, [&]<class F>(F) -> std::optional<int64_t> {
    if constexpr (F::kCodeBits > 0) {
      const int blocks = matrix.columns / F::kElements;
      for (int row = 0; row < matrix.rows; ++row) {
        for (int block = 0; block < blocks; ++block) {
          // A block's floating-point scales enter each of its groups, so the first group tells.
          const CodeGroup group = matrix.group<F>(row, block * F::kElements / kGroup);
          if (!std::isfinite(group.scale[0] + group.offset[0])) return int64_t{row} * blocks + block;
        }
      }
    }
    return std::nullopt;
  });
}

}  // namespace spillway
