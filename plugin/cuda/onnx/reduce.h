// Reductions over any axes. Half types compute in float and integers in int64; a result that is too large
// wraps around. The order of the terms is fixed.
#pragma once

#include "cuda/onnx/standard/types.h"
#include "cuda/runtime/walk.h"

namespace spillway::cuda {

// finish(combine(term(x), ...)). NaN is the largest number, negated or not.
struct Reducer {
  enum Term { same, magnitude, square, negated };
  enum Combine {
    add,
    multiply,
    maximum,
    log_sum_exp,
    first_largest,
    last_largest
  };  // the last two give an index
  enum Finish { nothing, mean, root, logarithm, negate };

  Term term;
  Combine combine;
  Finish finish;
};

struct Reduction {
  const void* input;
  void* output;  // [kept.count], of `type` or of int64 indices
  DType type;
  Reducer reducer;
  Walk kept, reduced;  // their offsets `a` add up to one in the input
};

void reduce(const Reduction& problem, const Scratch& scratch, Stream stream);

}  // namespace spillway::cuda
