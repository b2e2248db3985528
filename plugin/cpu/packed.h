// Operators on one packed matrix in host memory. Activations are float16, bfloat16 or float32.
#pragma once

#include "cpu/experts.h"
#include "formats/quantized_gather.h"

namespace spillway::cpu {

// `output` is [count, table.columns]. An index outside the table selects row 0.
void gather(const Matrix& table, const void* indices, DType index_type, int64_t count, void* output,
            DType output_type, Parallel& parallel);
void gather(const QuantizedGather& problem, Parallel& parallel);

// output = activation(input * weights^T, rounded to `type`), with `input` [rows, weights.columns].
void matmul(const Bank& weights, const void* input, void* output, DType type, int rows,
            const Activation& activation, Precision precision, Parallel& parallel);

// Each of `heads` has a matrix, as experts do. `input` is [rows, heads, input_pitch], and `output`
// [rows, heads, weights.rows].
void matmul_by_head(const Bank& weights, int heads, const float* input, int input_pitch, float* output,
                    int rows, Precision precision, Parallel& parallel);

}  // namespace spillway::cpu
