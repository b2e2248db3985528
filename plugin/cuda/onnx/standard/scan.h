// Running sums, and the lists of chosen positions that follow from them.
#pragma once

#include "cuda/onnx/standard/types.h"

namespace spillway::cuda {

// Half types add in float, and integers in int64.
struct Scan {
  const void* input;  // [outer, length, inner]
  void* output;       // likewise
  DType type, output_type;
  int64_t outer, length, inner;
  bool exclusive, reverse;
};

void scan(const Scan& problem, const Scratch& scratch, Stream stream);

// `sums` are the running sums of `count` zeros and ones. Lists the positions of the ones.
void list_ones(const int64_t* sums, int64_t count, int64_t* positions, Stream stream);

// coordinates[i] = positions[i] / stride % extent
void find_coordinates(const int64_t* positions, int64_t count, int64_t stride, int64_t extent,
                      int64_t* coordinates, Stream stream);

}  // namespace spillway::cuda
