// Vector conversions between float32 and the three floating-point tensor types.
#pragma once

#include "base/dtype.h"

namespace spillway::cpu {

void to_float(const void* from, DType type, int64_t count, float* to);
void from_float(const float* from, int64_t count, DType type, void* to);

}  // namespace spillway::cpu
