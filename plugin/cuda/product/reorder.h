// Takes the columns of activations, or of integer weights, in another order. All is in device memory.
#pragma once

#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

struct Reordering {
  const void* from;
  void* to;
  const int32_t* order;  // [columns]: where each comes from
  int64_t rows;
  int columns, bits;  // of an element: 2 to 8 for weights, 16 or 32 for activations
  int64_t row_bytes;
};

void reorder(const Reordering& problem, Stream stream);

}  // namespace spillway::cuda
