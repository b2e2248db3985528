#include "ops/quantized/scaling_contract.h"

#include <bit>

#include "ops/quantized/packed_contract.h"

namespace spillway::ops {

Format integer_format(int64_t bits, bool prepacked, std::string_view what) {
  using enum Format;
  require(bits == 2 || bits == 3 || bits == 4 || bits == 8, what, " must be 2, 3, 4 or 8, not ", bits);
  require(bits != 3 || !prepacked, what, " is 3, for which there is no prepacked layout");
  if (prepacked) return bits == 2 ? INT2_SM80 : bits == 4 ? INT4_SM80 : INT8_SM80;
  return bits == 2 ? INT2 : bits == 3 ? INT3 : bits == 4 ? INT4 : INT8;
}

int block_size(int64_t size, std::string_view what) {
  require(size >= 16 && size <= kMaxMatrixSide && std::has_single_bit(uint64_t(size)), what,
          " must be a power of two from 16 to ", kMaxMatrixSide, ", not ", size);
  return static_cast<int>(size);
}

Scaling scaling_of(DType type, int rows, int columns, int block, int bits, int block_rows) {
  const int blocks = block ? ceil_div(columns, block) : 1;
  return {.type = type,
          .halves = columns / 16,
          .block_shift = std::countr_zero(unsigned(block ? block : kMaxMatrixSide) / 16),
          .row_shift = std::countr_zero(unsigned(block_rows)),
          .blocks = blocks,
          .zero_row_bits = block ? round_up(blocks * bits, 8) : bits,
          .count = int64_t{ceil_div(rows, block_rows)} * blocks};
}

}  // namespace spillway::ops
