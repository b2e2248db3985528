// Element types of tensors, and scalar conversions of the 16-bit floats.
#pragma once

#include <cstring>
#include <ostream>

#include "base/common.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace spillway {

// Numbered as in ONNX's TensorProto.
enum class DType : int {
  undefined = 0,
  f32 = 1,
  u8 = 2,
  i8 = 3,
  i32 = 6,
  i64 = 7,
  boolean = 9,
  f16 = 10,
  f64 = 11,
  bf16 = 16,
};

struct DTypeInfo {
  const char* name;
  int bytes;  // 0 for a type that is not listed above
};

constexpr DTypeInfo describe(DType type) {
  switch (type) {
    case DType::f32:
      return {"float32", 4};
    case DType::u8:
      return {"uint8", 1};
    case DType::i8:
      return {"int8", 1};
    case DType::i32:
      return {"int32", 4};
    case DType::i64:
      return {"int64", 8};
    case DType::boolean:
      return {"bool", 1};
    case DType::f16:
      return {"float16", 2};
    case DType::f64:
      return {"float64", 8};
    case DType::bf16:
      return {"bfloat16", 2};
    default:
      return {nullptr, 0};
  }
}

constexpr int size_of(DType type) { return describe(type).bytes; }
constexpr bool is_half(DType type) { return type == DType::f16 || type == DType::bf16; }
constexpr bool is_float(DType type) { return type == DType::f32 || is_half(type); }

inline std::ostream& operator<<(std::ostream& out, DType type) {
  const char* name = describe(type).name;
  return name ? out << name : out << "ONNX type " << static_cast<int>(type);
}

SPILLWAY_SHARED float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

SPILLWAY_SHARED float bf16_to_float(uint16_t bits) { return float_from_bits(uint32_t{bits} << 16); }

SPILLWAY_SHARED float f16_to_float(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  // Moved into a float's fields, the value is 2^112 too small, subnormals included.
  const uint32_t sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
  if (rest >= 0x7c00u << 13) return float_from_bits(sign | 0x7f800000u | rest);
  return float_from_bits(sign | rest) * 0x1p112f;
#endif
}

}  // namespace spillway
