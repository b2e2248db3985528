// Sets of element types, and what else the standard operators' kernels share with their contracts.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

using TypeSet = uint64_t;

template <class... Types>
constexpr TypeSet set_of(Types... types) {
  return ((TypeSet{1} << static_cast<int>(types)) | ...);
}

constexpr bool has(TypeSet set, DType type) {
  return static_cast<unsigned>(type) < 64 && (set & set_of(type));
}

inline constexpr TypeSet kFloats = set_of(DType::f32, DType::f16, DType::bf16);
inline constexpr TypeSet kReals = kFloats | set_of(DType::f64);
inline constexpr TypeSet kSigned = set_of(DType::i8, DType::i16, DType::i32, DType::i64);
inline constexpr TypeSet kIntegers = kSigned | set_of(DType::u8, DType::u16, DType::u32, DType::u64);
inline constexpr TypeSet kNumbers = kReals | kIntegers;
inline constexpr TypeSet kBool = set_of(DType::boolean);
inline constexpr TypeSet kAnyType = kNumbers | kBool;

}  // namespace spillway::cuda
