// Element types of tensors, and scalar conversions of the short floats.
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
  u16 = 4,
  i16 = 5,
  i32 = 6,
  i64 = 7,
  boolean = 9,
  f16 = 10,
  f64 = 11,
  u32 = 12,
  u64 = 13,
  bf16 = 16,
  e4m3 = 17,
  u4 = 21,
  i4 = 22,
  e8m0 = 26,  // as the runtime numbers it; in a model file it is 24
};

struct DTypeInfo {
  const char* name;
  int bytes;  // 0 for a type that is not listed above, or is smaller
};

constexpr DTypeInfo describe(DType type) {
  switch (type) {
    case DType::f32:
      return {"float32", 4};
    case DType::u8:
      return {"uint8", 1};
    case DType::i8:
      return {"int8", 1};
    case DType::u16:
      return {"uint16", 2};
    case DType::i16:
      return {"int16", 2};
    case DType::u32:
      return {"uint32", 4};
    case DType::u64:
      return {"uint64", 8};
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
    case DType::e4m3:
      return {"float8e4m3fn", 1};
    case DType::u4:
      return {"uint4", 0};
    case DType::i4:
      return {"int4", 0};
    case DType::e8m0:
      return {"float8e8m0", 1};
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

// In a float16's fields, the value is 256 times too small.
SPILLWAY_SHARED float e4m3_to_float(uint8_t bits) {
  const int magnitude = bits & 0x7f;
  return 256 * f16_to_float(magnitude == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | magnitude << 7);
}

// 0xff, which stands for NaN, gives infinity.
SPILLWAY_SHARED float e8m0_to_float(uint8_t bits) { return float_from_bits(bits ? bits << 23 : 1 << 22); }

// The host takes any address; the device an aligned one.
template <class T>
SPILLWAY_SHARED T load_bits(const uint8_t* from) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(from);
#else
  T value;
  memcpy(&value, from, sizeof value);
  return value;
#endif
}

// An element of a tensor of any floating-point type up to float32.
SPILLWAY_SHARED float load_number(const uint8_t* data, DType type, int64_t index) {
  if (is_half(type)) {
    const auto bits = load_bits<uint16_t>(data + 2 * index);
    return type == DType::f16 ? f16_to_float(bits) : bf16_to_float(bits);
  }
  if (type == DType::f32) return load_bits<float>(data + 4 * index);
  return type == DType::e4m3 ? e4m3_to_float(data[index]) : e8m0_to_float(data[index]);
}

}  // namespace spillway
