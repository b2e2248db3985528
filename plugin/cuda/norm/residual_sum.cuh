// The sum of a ResidualNorm, for the kernels that normalize it.
#pragma once

#include "cuda/norm/rows.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {

inline constexpr int kPiece = 8;  // columns that a thread takes at once
using Piece = Vector<float, kPiece>;

__device__ __forceinline__ float sum_of_squares(const Piece& values) {
  float total = 0;
  for (const float value : values.at) total += value * value;
  return total;
}

// Of one `item`, which is a stream of a row. It is made after `await_previous`, by all the threads that
// share the item.
template <class Branch, bool kNormsBranch>
class ResidualSum {
 public:
  __device__ ResidualSum(const ResidualNorm& problem, unsigned item, unsigned row)
      : p(problem),
        residual_(p.residual + int64_t{p.residual_by_stream ? item : row} * p.width),
        branch_start_(int64_t{p.branch_by_stream ? item : row} * p.width),
        gate_(p.second_gate ? p.second_gate[row] : INFINITY),
        scale_(p.shares ? 2 * precise_sigmoid(p.shares[item]) * p.branch_scale : p.branch_scale) {
    if constexpr (kNormsBranch) {
      float squares = 0;
#pragma unroll 1
      for (unsigned column = threadIdx.x * kPiece; column < p.width; column += blockDim.x * kPiece) {
        const auto branch = load(p.branch, column);
        for (int i = 0; i < kPiece; ++i) squares += branch[i] * branch[i];
      }
      branch_factor_ = rsqrtf(__fdividef(row_sum<1>(squares), p.width) + p.epsilon);
    }
  }

  __device__ Piece at(unsigned column) const {
    const auto branch = load(p.branch, column), second = load(p.second, column);
    Piece sum = load_vector<kPiece>(residual_ + column);
    const float share = p.second_gate ? precise_sigmoid(gate_) : 1;
    const Piece gains = kNormsBranch ? load_vector<kPiece>(p.branch_weight + column) : Piece{};
    for (int i = 0; i < kPiece; ++i) {
      const float added = kNormsBranch ? branch[i] * branch_factor_ * gains.at[i] : branch[i];
      sum.at[i] = sum.at[i] * p.residual_scale + (added + second[i] * share) * scale_;
    }
    return sum;
  }

 private:
  __device__ Loaded<Branch, kPiece> load(const void* data, unsigned column) const {
    return data ? Loaded<Branch, kPiece>(static_cast<const Branch*>(data) + branch_start_ + column)
                : Loaded<Branch, kPiece>{};
  }

  const ResidualNorm& p;
  const float* const residual_;
  const int64_t branch_start_;
  const float gate_, scale_;
  float branch_factor_ = 0;
};

}  // namespace spillway::cuda
