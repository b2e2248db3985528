// INT4 whose scales cover whole groups of 32, as in nearly every 4-bit ONNX model. It has a reader of its
// own, which scales half as often as the general one and takes a row's short last chunk in place.
#pragma once

#include "cpu/vector/row_reader.h"

namespace spillway::cpu {
namespace {

struct Int4ByGroup : blocks::INT4 {
  static bool describes(const Matrix& weights) {
    const Scaling& rule = weights.scaling;
    return weights.format == Format::INT4 && rule.type != DType::undefined && rule.block_shift > 0 &&
           rule.row_shift == 0 && rule.halves % 2 == 0;
  }
};

template <>
struct Decoder<Int4ByGroup> {
  static constexpr int kSpan = kGroup;

  // A byte's low nibble is an even code, and its high one the next.
  SPILLWAY_INLINE static Words wide_codes(const uint8_t* chunk, int v, int parity) {
    const Words groups = load_halves(chunk + v / 4 * 2 * kVectorBytes, 32, v / 2 % 2);
    const Words bytes = shuffle_runs(
        groups, by_lane([&](int i) { return 0x80018000 + 0x00010001 * (v % 2 * 8 + i % 4 * 2); }));
    return parity ? Words(Shorts(bytes) >> 4) : bytes & 0x000f000f;
  }
};

// It reads past a row's end: a chunk of codes, 8 scales, and 8 bytes of zero points.
template <>
class RowReader<Int4ByGroup> {
 public:
  static bool has_room(const Matrix& weights, int row) {
    constexpr int kMargin = 24;  // scales
    return weights.scale_index(row, weights.scaling.blocks) + kMargin <= weights.scaling.count;
  }

  SPILLWAY_INLINE RowReader(const Matrix& weights, int row)
      : rule_(weights.scaling),
        codes_(weights.row<blocks::INT4>(row)),
        scales_(weights.parts[kScales]),
        zeros_(weights.parts[kZeros]),
        first_scale_(weights.scale_index(row, 0)),
        first_zero_bit_(weights.zero_bit(row, 0, 4)) {}

  SPILLWAY_INLINE const uint8_t* chunk(unsigned column) const { return codes_ + column / 2; }

  SPILLWAY_INLINE Scales<kGroup> scales(const uint8_t* /*chunk*/, unsigned column) const {
    const int group = column / kGroup;
    Scales<kGroup> out = eight_blocks(group >> shift(), rule_.type);
    if (shift() > 0) out = of_groups(out, 0);
    clear_past_end(out, group);
    return out;
  }

  // The same for a run of chunks, which starts at a multiple of a power of two that is no less than `count`.
  // This loop has few branches, and decodes a large block's scale only once.
  SPILLWAY_INLINE void scales_of_run(int first, int count, Scales<kGroup>* __restrict to) const {
    const auto read = [&](DType type) SPILLWAY_LAMBDA {
      if (shift() == 0) {
        for (int c = 0; c < count; ++c) to[c] = eight_blocks(8 * (first + c), type);
        return;
      }
      const int covered = 1 << shift();  // chunks, by eight blocks
      for (int c = 0; c < count; c += covered) {
        const Scales<kGroup> blocks = eight_blocks(8 * (first + c) >> shift(), type);
        for (int i = 0; i < std::min(covered, count - c); ++i) to[c + i] = of_groups(blocks, 8 * i);
      }
    };
    rule_.type == DType::f32   ? read(DType::f32)
    : rule_.type == DType::f16 ? read(DType::f16)
                               : read(rule_.type);
    clear_past_end(to[count - 1], 8 * (first + count - 1));
  }

 private:
  static constexpr uint32_t kEightLanes[] = {0, 1, 2, 3, 4, 5, 6, 7};

  int shift() const { return rule_.block_shift - 1; }  // a block has 2^shift groups

  SPILLWAY_INLINE Scales<kGroup> eight_blocks(int first, DType type) const {
    const Eight size = eight_numbers(scales_, type, first_scale_ + first);
    return {{size}, {size * -zeros(first, type)}};
  }

  // For eight groups, from the `first` of those that the blocks cover.
  SPILLWAY_INLINE Scales<kGroup> of_groups(const Scales<kGroup>& blocks, uint32_t first) const {
    const EightWords block = (load<EightWords>(kEightLanes) + first) >> shift();
    return {{choose(blocks.scale[0], block)}, {choose(blocks.offset[0], block)}};
  }

  SPILLWAY_INLINE void clear_past_end(Scales<kGroup>& eight, int first_group) const {
    if (const int left = rule_.halves / 2 - first_group; left < 8) [[unlikely]] {
      const auto inside = load<EightWords>(kEightLanes) < static_cast<uint32_t>(std::max(left, 0));
      eight = {{select(inside, eight.scale[0], Eight{})}, {select(inside, eight.offset[0], Eight{})}};
    }
  }

  SPILLWAY_INLINE Eight zeros(int block, DType type) const {
    if (rule_.zeros == Scaling::Zeros::none) return float{blocks::INT4::kZero} - Eight{};
    if (rule_.zeros == Scaling::Zeros::floats) return eight_numbers(zeros_, type, first_scale_ + block);
    const uint64_t bit = first_zero_bit_ + 4 * block;
    return to_eight(fields<4>(static_cast<uint32_t>(load<uint64_t>(zeros_ + bit / 8) >> bit % 8)));
  }

  const Scaling& rule_;
  const uint8_t *codes_, *scales_, *zeros_;
  int64_t first_scale_, first_zero_bit_;
};

// Divides a product's rows: the kernel `quick` takes those that this reader can, and `general` the rest.
// Which of them takes a row does not depend on how the matrix is divided among threads.
template <class Tokens, class Kernel>
void divide_int4_rows(const Matrix& weights, Tokens tokens, Products out, Kernel quick, Kernel general) {
  Matrix head = weights, tail = weights;
  while (head.rows > 0 && !RowReader<Int4ByGroup>::has_room(head, head.rows - 1)) --head.rows;
  if (head.rows > 0) quick(head, tokens, out);

  // A kernel may overwrite what follows its last row, so these go by way of a buffer.
  for (int row = head.rows; row < weights.rows; row += kTileRows) {
    alignas(64) float sums[kBlockTokens * kTileRows];
    tail.first = weights.tensor_row(row), tail.rows = std::min(kTileRows, weights.rows - row);
    general(tail, tokens, Products{sums, kTileRows, out.tokens});
    for (int t = 0; t < out.tokens; ++t)
      std::copy_n(sums + t * kTileRows, tail.rows, out.sums + t * out.stride + row);
  }
}

}  // namespace
}  // namespace spillway::cpu
