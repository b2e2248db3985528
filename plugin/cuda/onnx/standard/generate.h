// Tensors that are made from a few numbers. A `pattern` is an element's bytes, repeated.
#pragma once

#include "cuda/onnx/standard/types.h"

namespace spillway::cuda {

void fill(void* output, int64_t bytes, uint64_t pattern, Stream stream);

// output[i * stride] = start + i * delta
template <class Number>
struct Progression {
  void* output;
  DType type;
  int64_t count, stride;
  Number start, delta;
};

void generate(const Progression<int64_t>& problem, Stream stream);
void generate(const Progression<double>& problem, Stream stream);

// Writes one element for each index from -depth to depth - 1, and leaves the others as they are.
struct Marks {
  const int64_t* indices;  // [outer, inner]
  void* output;            // [outer, depth, inner]
  int element_bytes;
  int64_t outer, depth, inner;
  uint64_t pattern;
};

void mark(const Marks& problem, Stream stream);

}  // namespace spillway::cuda
