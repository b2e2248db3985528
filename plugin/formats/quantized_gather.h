// Entries of a tensor of integer codes, quantized in blocks along any axis.
#pragma once

#include "base/dtype.h"

namespace spillway {

struct QuantizedGather {
  const uint8_t *codes, *scales, *zeros;  // codes and zero points are streams of `bits`; `zeros` may be null
  int bits, default_zero;
  bool is_signed;
  int64_t entries, entry_size;        // the codes are [any, entries, entry_size],
  int64_t axis_size, axis_stride;     // and also [any, axis_size, axis_stride]
  int64_t block, blocks;              // along that axis
  int64_t row_scales, zero_row_bits;  // the scales' last dimension, and the size of its zero points
  const void* indices;                // a negative one counts from the end, and one out of range gives zeros
  DType index_type;
  int64_t count;
  void* output;  // [any, count, entry_size], of the scales' type
  DType type;
  int64_t output_size;

  SPILLWAY_SHARED int field(const uint8_t* stream, int64_t bit) const {
    const int value = stream[bit / 8] >> bit % 8 & ((1 << bits) - 1);
    return is_signed ? value - 2 * (value & 1 << (bits - 1)) : value;
  }

  // An element of the output.
  SPILLWAY_SHARED float operator[](int64_t at) const {
    const int64_t item = at / entry_size, place = item % count;
    int64_t entry = index_type == DType::i32 ? static_cast<const int32_t*>(indices)[place]
                                             : static_cast<const int64_t*>(indices)[place];
    if (entry < -entries || entry >= entries) return 0;
    entry += entry < 0 ? entries : 0;
    const int64_t code = (item / count * entries + entry) * entry_size + at % entry_size,
                  line = code / axis_stride;
    const int64_t scale =
        (line / axis_size * blocks + line % axis_size / block) * axis_stride + code % axis_stride;
    const int zero =
        zeros ? field(zeros, scale / row_scales * zero_row_bits + scale % row_scales * bits) : default_zero;
    return static_cast<float>(field(codes, code * bits) - zero) * load_number(scales, type, scale);
  }
};

}  // namespace spillway
