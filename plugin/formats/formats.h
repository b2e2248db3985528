// The list of weight formats, from which dispatch and instantiation derive.
#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <string_view>

#include "formats/blocks.h"

// The build reads this list too, and compiles one CUDA unit for each entry.
#define SPILLWAY_FORMATS(X) X(F32) X(F16) X(BF16) X(Q8_0) X(Q4_0) X(Q4_K) X(Q5_K) X(Q6_K)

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

// Both throw an error that names `what` and lists the formats there are.
Format format_from_id(int64_t id, std::string_view what);
Format format_from_name(std::string_view name, std::string_view what);

std::ostream& operator<<(std::ostream& out, Format format);

constexpr int block_elements(Format format) {
  return visit(format, []<class F>(F) { return F::kElements; });
}

constexpr int block_bytes(Format format) {
  return visit(format, []<class F>(F) { return F::kBytes; });
}

// `columns` is a multiple of the block's elements.
constexpr int64_t row_bytes(Format format, int64_t columns) {
  return columns / block_elements(format) * block_bytes(format);
}

// A packed matrix. `columns` is a multiple of kGroup and of the format's block.
struct Matrix {
  const uint8_t* data;
  Format format;
  int rows, columns;
  int64_t row_stride;  // in bytes
};

// The first block, counted along the rows, with a scale that is not finite. The matrix is in host memory.
std::optional<int64_t> find_damaged_block(const Matrix& matrix);

}  // namespace spillway
