// Normalization of rows.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

// sum = input + skip + bias; output = (normalized sum * scale + shift) * activated gate, all in float.
struct Norm {
  enum Kind {
    root_mean_square,  // x / sqrt(mean(x^2) + epsilon)
    centered,          // the same of x - mean(x)
    l1,                // x / sum(|x|), or 0
    l2,                // x / sqrt(sum(x^2)), or 0
  };

  // Where the input has ids, input, skip and bias are tables. Without ids, a row's number is its id.
  struct Lookup {
    const int32_t* ids;  // one a row
    int64_t entries;     // the table's rows
  };

  const void* input;  // [rows, width]
  const void* skip;   // [skip_rows, width], repeated down the rows; or null
  const void* bias;   // [width] or null
  const void* scale;  // [width] or null
  void* output;       // [rows, width]
  void* sum;          // [rows, width] or null
  DType type;
  int rows, skip_rows, width;
  float epsilon;

  Kind kind;
  const void* shift;  // [width] or null
  const void* gate;   // [rows, width] or null
  bool silu;          // the gate's activation; the sigmoid otherwise
  Lookup input_lookup, skip_lookup, bias_lookup;
  Fault* fault;          // for ids outside their table
  float *mean, *factor;  // [rows] or null: what is subtracted from a row, and what then multiplies it
};

void normalize(const Norm& problem, Stream stream);

}  // namespace spillway::cuda
