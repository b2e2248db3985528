// The product of two small float32 matrices, in blocks whose sums stay in registers.
#pragma once

namespace spillway::cpu {
namespace {

template <int kRows, int kVectors>
SPILLWAY_INLINE void multiply_add_block(const FloatProduct& p, int row, int column) {
  const float *a = p.a.data + row * p.a.pitch, *b = p.b.data + column;
  Floats sums[kRows * kVectors] = {};
  for (int k = 0; k < p.depth; ++k, ++a, b += p.b.pitch) {
    SPILLWAY_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i] += load<Floats>(b + i % kVectors * kLanes) * a[i / kVectors * p.a.pitch];
  }
  SPILLWAY_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* const to = p.to + (row + i / kVectors) * p.to_pitch + column + i % kVectors * kLanes;
    store(to, p.keep ? load<Floats>(to) * p.keep[row + i / kVectors] + sums[i] : sums[i]);
  }
}

// Columns are taken in strips of kVectors, and the rest in narrower ones.
template <int kRows, int kVectors>
SPILLWAY_INLINE void multiply_add_rows(const FloatProduct& p, int row) {
  int column = 0;
  for (; column + kVectors * kLanes <= p.width; column += kVectors * kLanes)
    multiply_add_block<kRows, kVectors>(p, row, column);
  for (; column + kLanes <= p.width; column += kLanes) multiply_add_block<kRows, 1>(p, row, column);
  for (; column < p.width; ++column) {
    for (int r = 0; r < kRows; ++r) p.compute_element(row + r, column);
  }
}

void multiply_add(const FloatProduct& product) {
  const FloatProduct p = product;  // which no store can change
  int row = 0;
  for (; row + 4 <= p.rows; row += 4) multiply_add_rows<4, kStripVectors>(p, row);
  for (; row < p.rows; ++row) multiply_add_rows<1, 4>(p, row);
}

}  // namespace
}  // namespace spillway::cpu
