// The vector kernels, written once for any vector width. The unit of an instruction set defines the
// primitives that they use, then includes this.
#pragma once

#include "cpu/vector/attend.h"
#include "cpu/vector/delta_rule.h"
#include "cpu/vector/multiply_add.h"
#include "cpu/vector/multiply_float.h"
#include "cpu/vector/multiply_int16.h"

namespace spillway::cpu {
namespace {

constexpr Kernels vector_kernels(const char* name) {
  return {name,           widen,    shorten,    decode, quantize,   multiply_int16,
          multiply_float, activate, add_scaled, attend, delta_rule, multiply_add};
}

}  // namespace
}  // namespace spillway::cpu
