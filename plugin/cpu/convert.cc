#include "cpu/convert.h"

#include "cpu/kernels.h"

namespace spillway::cpu {

void to_float(const void* from, DType type, int64_t count, float* to) {
  if (is_half(type)) {
    kernels().widen(from, type, count, to);
  } else if (count > 0) {
    memmove(to, from, count * sizeof(float));
  }
}

void from_float(const float* from, int64_t count, DType type, void* to) {
  if (is_half(type)) {
    kernels().shorten(from, count, type, to);
  } else if (count > 0) {
    memmove(to, from, count * sizeof(float));
  }
}

}  // namespace spillway::cpu
