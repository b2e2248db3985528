// The list of weight formats, from which dispatch and instantiation derive.
#pragma once

#include <ostream>
#include <string_view>
#include <type_traits>

#include "formats/iq_blocks.h"
#include "formats/k_blocks.h"
#include "formats/planar.h"
#include "formats/simple_blocks.h"

// The build reads this list too, and compiles one CUDA unit for each entry.
// clang-format off
#define SPILLWAY_FORMATS(X)                                                                          \
  X(F32) X(F16) X(BF16) X(Q8_0) X(Q5_1) X(Q5_0) X(Q4_1) X(Q4_0) X(Q2_0) X(TQ2_0) X(TQ1_0) X(MXFP4)   \
  X(NVFP4) X(Q6_K) X(Q5_K) X(Q4_K) X(Q3_K) X(Q2_K) X(IQ4_NL) X(IQ4_XS) X(IQ3_S) X(IQ3_XXS) X(IQ2_S)  \
  X(IQ2_XS) X(IQ2_XXS) X(IQ1_M) X(IQ1_S) X(Q1_0) X(F8_E4M3)                                          \
  X(INT8) X(INT4) X(INT3) X(INT2) X(INT8_SM80) X(INT4_SM80) X(INT2_SM80) X(FP8) X(FP4)
// clang-format on

namespace spillway {

enum class Format : int {
#define SPILLWAY_ENTRY(F) F = blocks::F::kId,
  SPILLWAY_FORMATS(SPILLWAY_ENTRY)
#undef SPILLWAY_ENTRY
};

// Calls `body` with the format's definition: visit(format, []<class F>(F) { return F::kBytes; }).
template <class Body>
constexpr decltype(auto) visit(Format format, Body&& body) {
  switch (format) {
#define SPILLWAY_ENTRY(F) \
  case Format::F:         \
    return body(blocks::F{});
    SPILLWAY_FORMATS(SPILLWAY_ENTRY)
#undef SPILLWAY_ENTRY
  }
  __builtin_unreachable();
}

template <class F>
inline constexpr bool kIsPlanar = std::is_base_of_v<blocks::Planar, F>;

// How many rows are interleaved.
template <class F>
inline constexpr int kBundle = 1;
template <class F>
  requires(F::kBundle > 1)
inline constexpr int kBundle<F> = F::kBundle;

// These know GGUF's formats. Both throw an error that names `what` and lists those.
Format format_from_id(int64_t id, std::string_view what);
Format format_from_name(std::string_view name, std::string_view what);

std::ostream& operator<<(std::ostream& out, Format format);

constexpr int block_elements(Format format) {
  return visit(format, []<class F>(F) { return F::kElements; });
}

constexpr int block_bytes(Format format) {
  return visit(format, []<class F>(F) { return F::kBytes; });
}

constexpr int code_bits(Format format) {
  return visit(format, []<class F>(F) { return F::kCodeBits; });
}

constexpr int bundle_rows(Format format) {
  return visit(format, []<class F>(F) { return kBundle<F>; });
}

// `columns` is a multiple of the block's elements.
constexpr int64_t row_bytes(Format format, int64_t columns) {
  return columns / block_elements(format) * block_bytes(format);
}

// The type of a format whose weights are plain floats; undefined for the others.
constexpr DType float_type(Format format) {
  return format == Format::F32    ? DType::f32
         : format == Format::F16  ? DType::f16
         : format == Format::BF16 ? DType::bf16
                                  : DType::undefined;
}

}  // namespace spillway
