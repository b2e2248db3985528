// The rules that QMoE and MatMulNBits share for integer codes with separate scales.
#pragma once

#include "formats/matrix.h"

namespace spillway::ops {

// Throws an error naming `what` where there is no such format.
Format integer_format(int64_t bits, bool prepacked, std::string_view what);

// A power of two, from 16 on.
int block_size(int64_t size, std::string_view what);

// Scales for `rows` rows of `columns`: one for each `block` columns of `block_rows` rows, or with a `block`
// of 0, one a row. Packed zero points are laid out for codes of `bits`.
Scaling scaling_of(DType type, int rows, int columns, int block, int bits, int block_rows = 1);

}  // namespace spillway::ops
