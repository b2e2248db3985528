#include "base/variants.h"
#include "cuda/product/narrow.h"
#include "cuda/product/task.h"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kPiece = 4, kUsualPieces = 2, kMostPieces = 4;  // of a row, that a thread has

// A block computes one output. Constant weights are in registers before the previous kernel ends.
template <class W, class T, int kPieces>
__global__ void __launch_bounds__(kMaxRowThreads) narrow_kernel(const __grid_constant__ PackedMatMul p) {
  const Bank& bank = p.weights;
  const int output = blockIdx.x, columns = bank.columns;
  const T* const input = static_cast<const T*>(p.input) + blockIdx.y * columns;
  const auto load = [&]<class E>(const E* row, int piece) {
    const int column = (piece * blockDim.x + threadIdx.x) * kPiece;
    return column < columns ? Loaded<E, kPiece>(row + column) : Loaded<E, kPiece>{};
  };
  if (!p.constant_weights) await_previous();
  Loaded<W, kPiece> weights[kPieces];
  for (int i = 0; i < kPieces; ++i)
    weights[i] = load(reinterpret_cast<const W*>(bank.planes[kCodes].data) + output * columns, i);
  const float factor = bank.factor_of(0), bias = bank.bias_of(0, output);
  if (p.constant_weights) await_previous();

  Loaded<T, kPiece> inputs[kPieces];
  for (int i = 0; i < kPieces; ++i) inputs[i] = load(input, i);
  float sum = 0;
  for (int i = 0; i < kPieces; ++i) {
    for (int j = 0; j < kPiece; ++j) sum = fmaf(weights[i][j], inputs[i][j], sum);
  }
  sum = fmaf(row_sum(sum), factor, bias);
  if (threadIdx.x > 0) return;
  const int at = blockIdx.y * (p.output_pitch ? p.output_pitch : bank.rows) + output;
  if (p.raw_sums) {
    static_cast<float*>(p.output)[at] = sum;
  } else {
    const bool activates = p.activation.kind != Activation::Kind::identity;
    static_cast<T*>(p.output)[at] = activates ? p.activation(round_to<T>(sum)) : sum;
  }
}

}  // namespace

bool is_narrow(const PackedMatMul& p) {
  return is_float(float_type(p.weights.format)) && !p.round_weights && p.rows <= kFewRows &&
         p.weights.rows <= 4 * properties().multiprocessors &&
         p.weights.columns <= kMaxRowThreads * kMostPieces * kPiece;
}

void multiply_narrow(const PackedMatMul& p, Stream stream) {
  const bool is_long = p.weights.columns > kMaxRowThreads * kUsualPieces * kPiece;
  const int threads =
      round_up(ceil_div(p.weights.columns, (is_long ? kMostPieces : kUsualPieces) * kPiece), kWarp);
  note_variant("narrow");
  visit_float(float_type(p.weights.format), [&]<class W>(W) {
    visit_float(p.type, [&]<class T>(T) {
      launch(is_long ? narrow_kernel<W, T, kMostPieces> : narrow_kernel<W, T, kUsualPieces>,
             {dim3(p.weights.rows, p.rows), dim3(threads)}, stream, p);
    });
  });
}

}  // namespace spillway::cuda
