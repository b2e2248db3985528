#include "cuda/onnx/dense/integer.h"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

__device__ int as_signed(const ByteMatrices& x, uint8_t byte) {
  return x.is_unsigned ? byte - 128 : int8_t(byte);
}

// A thread takes one vector of a line. Neighbouring threads read neighbouring memory.
__global__ void pack_kernel(const ByteMatrices x) {
  const int64_t vectors = x.padded_depth() / kBytePadding, lines = x.padded_lines();
  const int64_t matrix = thread_item() / (vectors * lines), at = thread_item() % (vectors * lines);
  const int64_t line = x.transposed ? at % lines : at / vectors;
  const int64_t first = (x.transposed ? at / lines : at % vectors) * kBytePadding;
  const uint8_t* from = x.data + matrix * x.lines * x.depth + line * (x.transposed ? 1 : x.depth);
  await_previous();
  if (matrix >= x.count) return;
  Vector<int8_t> bytes;
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kBytePadding; ++i) {
    const bool inside = line < x.lines && first + i < x.depth;
    sum += bytes.at[i] = inside ? as_signed(x, from[(first + i) * (x.transposed ? x.lines : 1)]) : 0;
  }
  store_vector(x.packed + (matrix * lines + line) * x.padded_depth() + first, bytes);
  if (line < x.lines) atomicAdd(x.sums + matrix * x.lines + line, sum);
}

// The sum of (a - p)(b - q) is that of ab, less q times a's and p times b's, plus pq for each term. It may
// wrap.
__global__ void subtract_kernel(const int32_t* products, const ByteMatrices a, const ByteMatrices b,
                                const __grid_constant__ Walk batch, int32_t* output) {
  const int64_t item = thread_item(), line = item / b.lines, matrix = line / a.lines;
  const int64_t column = item - line * b.lines, row = line - matrix * a.lines;
  const Offsets at = batch.locate(matrix);
  const auto zero = [](const ByteMatrices& x, int64_t which, int64_t index) -> uint32_t {
    return as_signed(x,
                     x.zero_points ? x.zero_points[which * x.zero_strides.a + index * x.zero_strides.b] : 0);
  };
  await_previous();
  if (matrix >= batch.count) return;
  const uint32_t p = zero(a, at.a, row), q = zero(b, at.b, column);
  output[item] = products[line * b.padded_lines() + column] - q * a.sums[at.a * a.lines + row] -
                 p * b.sums[at.b * b.lines + column] + p * q * uint32_t(a.depth);
}

}  // namespace

void pack_bytes(const ByteMatrices& x, Stream stream) {
  clear(x.sums, x.count * x.lines * sizeof(int32_t), stream);
  launch(pack_kernel, thread_per_item(x.count * x.padded_lines() * x.padded_depth() / kBytePadding), stream,
         x);
}

void subtract_zero_points(const int32_t* products, const ByteMatrices& a, const ByteMatrices& b,
                          const Walk& batch, int32_t* output, Stream stream) {
  launch(subtract_kernel, thread_per_item(batch.count * a.lines * b.lines), stream, products, a, b, batch,
         output);
}

}  // namespace spillway::cuda
