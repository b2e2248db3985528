// Copies that move elements without looking at them.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/walk.h"

namespace spillway::cuda {

// Operand `a` of the walk is the source and `b` the destination.
void copy_strided(void* to, const void* from, int element_bytes, const Walk& walk, Stream stream);

}  // namespace spillway::cuda
