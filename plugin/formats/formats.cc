#include "formats/formats.h"

#include <cmath>

#include "base/error.h"

namespace spillway {
namespace {

#define SPILLWAY_ENTRY(F) Format::F,
constexpr Format kFormats[] = {SPILLWAY_FORMATS(SPILLWAY_ENTRY)};
#undef SPILLWAY_ENTRY

template <class Value>
[[noreturn]] void refuse(std::string_view what, const Value& value) {
  std::string known;
  for (Format format : kFormats) known += concat(known.empty() ? "" : ", ", format, " (", int(format), ")");
  fail(what, " is ", value, ", which is not a supported weight format; those are ", known);
}

}  // namespace

Format format_from_id(int64_t id, std::string_view what) {
  for (Format format : kFormats) {
    if (static_cast<int>(format) == id) return format;
  }
  refuse(what, id);
}

Format format_from_name(std::string_view name, std::string_view what) {
  for (Format format : kFormats) {
    if (concat(format) == name) return format;
  }
  refuse(what, concat('\'', name, '\''));
}

std::ostream& operator<<(std::ostream& out, Format format) {
  return out << visit(format, []<class F>(F) { return F::kName; });
}

std::optional<int64_t> find_damaged_block(const Matrix& matrix) {
  return visit(matrix.format, [&]<class F>(F) -> std::optional<int64_t> {
    if constexpr (F::kCodeBits > 0) {
      const int blocks = matrix.columns / F::kElements;
      for (int64_t row = 0; row < matrix.rows; ++row) {
        for (int block = 0; block < blocks; ++block) {
          // A block's floating-point scales enter each of its groups, so the first group tells.
          const CodeGroup group =
              F::unpack(matrix.data + row * matrix.row_stride, block * F::kElements / kGroup);
          if (!std::isfinite(group.scale[0] + group.offset[0])) return row * blocks + block;
        }
      }
    }
    return std::nullopt;
  });
}

}  // namespace spillway
