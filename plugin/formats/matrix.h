// A matrix of packed weights: where its rows are, and for a planar format, their scales.
#pragma once

#include <optional>

#include "formats/formats.h"

namespace spillway {

// The tensors of one matrix. Only planar formats have more than the first.
enum Part { kCodes, kScales, kZeros, kParts };

// How a planar format's scales and zero points belong to its weights.
struct Scaling {
  enum class Zeros { none, packed, floats };  // packed ones are a stream of codes; floats are like the scales

  DType type = DType::undefined;  // of the scales; without any, they are 1
  Zeros zeros = Zeros::none;
  int halves = 0;                      // runs of 16 weights in a row; past them, weights are zero
  int block_shift = 0, row_shift = 0;  // 2^block_shift such runs of 2^row_shift rows share a scale
  int blocks = 0;                      // scales in a row
  int zero_row_bits = 0;               // of packed zero points
  int64_t count = 0;                   // scales in all

  bool operator==(const Scaling&) const = default;
};

// Row j is row first + j * step of the tensors, so fused gate and up can be two matrices.
struct Packing {
  Format format = Format::F32;
  int rows = 0, columns = 0;  // `columns` is a multiple of kGroup and of the format's block
  int first = 0, step = 1;
  Scaling scaling;

  SPILLWAY_SHARED int tensor_row(int row) const { return first + row * step; }
  int64_t row_bytes() const { return spillway::row_bytes(format, columns); }

  // Of a row's first byte, among the codes.
  template <class F>
  SPILLWAY_SHARED int64_t row_offset(int row) const {
    const unsigned at = tensor_row(row), within = at % kBundle<F>;
    return int64_t{at - within} * (unsigned(columns) / F::kElements * F::kBytes) + within * F::kBytes;
  }

  // Completes a group that a planar format has unpacked. Other formats' groups stay as they are.
  template <class F, class Group>
  SPILLWAY_SHARED Group scaled(Group weights, const uint8_t* scales, const uint8_t* zeros, int row,
                               int group) const {
    if constexpr (kIsPlanar<F>) {
      Step level = step_of<F>(scales, zeros, row, 2 * group);
      weights.set(0, level.size, level.zero);
      if (scaling.block_shift == 0) level = step_of<F>(scales, zeros, row, 2 * group + 1);
      weights.set(1, level.size, level.zero);
    }
    return weights;
  }

  struct Step {
    float size, zero;
  };

  template <class F>
  SPILLWAY_SHARED Step step_of(const uint8_t* scales, const uint8_t* zeros, int row, int half) const {
    if (half >= scaling.halves) return {0, 0};
    if (scaling.type == DType::undefined) return {F::kUnit, F::kZero};
    const int block = half >> scaling.block_shift;
    const int64_t index = scale_index(row, block);
    Step out{F::kUnit * load_number(scales, scaling.type, index), F::kZero};
    if (scaling.zeros == Scaling::Zeros::floats) out.zero = load_number(zeros, scaling.type, index);
    if (scaling.zeros == Scaling::Zeros::packed) {
      const int64_t bit = zero_bit(row, block, F::kCodeBits);
      const int skew = bit % 8, next = skew + F::kCodeBits > 8 ? zeros[bit / 8 + 1] << 8 : 0;
      out.zero = static_cast<float>((zeros[bit / 8] | next) >> skew & ((1 << F::kCodeBits) - 1));
    }
    return out;
  }

  SPILLWAY_SHARED int64_t scale_index(int row, int block) const {
    return int64_t{tensor_row(row) >> scaling.row_shift} * scaling.blocks + block;
  }

  SPILLWAY_SHARED int64_t zero_bit(int row, int block, int bits) const {
    return int64_t{tensor_row(row)} * scaling.zero_row_bits + block * bits;
  }
};

// Where byte `offset` of a row is, from the row's first.
template <class F>
SPILLWAY_SHARED int place_in_row(int offset) {
  return kBundle<F> == 1 ? offset : offset + offset / F::kBytes * (F::kBytes * (kBundle<F> - 1));
}

// Like F::unpack, for a row that may be interleaved with others.
template <class F>
SPILLWAY_SHARED auto unpack_in_place(const uint8_t* row, int group) {
  const int passed = kBundle<F> == 1 ? 0 : group * kGroup / F::kElements * F::kBytes;
  return F::unpack(row + (place_in_row<F>(passed) - passed), group);
}

struct Matrix : Packing {
  const uint8_t* parts[kParts] = {};

  template <class F>
  SPILLWAY_SHARED const uint8_t* row(int j) const {
    return parts[kCodes] + row_offset<F>(j);
  }

  // Weights [32 * index, 32 * index + 32) of row j.
  template <class F>
  SPILLWAY_SHARED auto group(int j, int index) const {
    return scaled<F>(unpack_in_place<F>(row<F>(j), index), parts[kScales], parts[kZeros], j, index);
  }
};

// The first block, counted along the rows, with a scale that is not finite. The matrix is in host memory.
std::optional<int64_t> find_damaged_block(const Matrix& matrix);

}  // namespace spillway
