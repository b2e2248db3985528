// Operators on one packed matrix in device memory. Activations are float16, bfloat16 or float32.
#pragma once

#include <span>

#include "base/tactic.h"
#include "cuda/runtime/runtime.h"
#include "formats/experts.h"
#include "formats/quantized_gather.h"

namespace spillway::cuda {

// The kernels read codes and `input` in whole chunks of this size and alignment, up to the end of the last.
// Callers copy what starts elsewhere to scratch memory.
inline constexpr int kPackedAlignment = 16;

struct PackedGather {
  Matrix table;         // in one of GGUF's formats
  const void* indices;  // one outside the table selects row 0
  DType index_type;
  int64_t count;
  void* output;  // [count, table.columns]
  DType output_type;
};

void gather(const PackedGather& problem, Stream stream);
void gather(const QuantizedGather& problem, Stream stream);

// output = activation(input * weights^T * factor + bias, rounded to `type`)
struct PackedMatMul {
  Bank weights;       // of one expert
  const void* input;  // [rows, weights.columns]
  void* output;       // [rows, weights.rows]
  DType type;
  int rows;
  Activation activation;
  bool round_weights;             // to `type` for few rows too; many rows always do
  bool constant_weights = false;  // no kernel writes them, so they can load early
  bool raw_sums = false;          // the output is float32, with no activation
  Tactic tactic;
  // Several heads each have a matrix, as experts do. The input is then [rows, heads, input_pitch], and the
  // output [rows, heads, weights.rows]. There is no bias or factor.
  int heads = 1, input_pitch = 0;
  // With rows, the output is activation(the product, that with `up`). The two need one format.
  Bank up;
  const float* stored_up = nullptr;  // or the raw sums of such a second product, which has run before
  int output_pitch = 0;              // where the output is some columns of a wider matrix
  // The stream's last launch was another product of this input, which need not be waited for.
  bool beside_previous = false;
};

void matmul(const PackedMatMul& problem, Stream stream);
// Plain products of one input.
void matmul_side_by_side(std::span<const PackedMatMul> problems, Stream stream);

}  // namespace spillway::cuda
