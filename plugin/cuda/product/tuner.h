// Measures the ways to launch a dense product.
#pragma once

#include "base/budget.h"
#include "cuda/product/packed.h"

namespace spillway::cuda {

// The fastest tactics on the current device. The problem's data and its count of rows are not read.
Tactics tune(PackedMatMul problem, const std::shared_ptr<Budget>& budget);

}  // namespace spillway::cuda
