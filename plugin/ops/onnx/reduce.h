// Sums over axes, for ReduceSum and for operators that count a mask.
#pragma once

#include "ops/operator.h"

namespace spillway::ops {

// `output` has an element for each position of the other axes.
void sum_axes(Context& context, const Tensor& input, const std::vector<int>& axes, void* output);

}  // namespace spillway::ops
