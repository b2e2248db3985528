#include "formats/formats.h"

#include <vector>

#include "base/error.h"

namespace spillway {
namespace {

std::vector<Format> gguf_formats() {
  std::vector<Format> list;
#define SPILLWAY_ENTRY(F) \
  if (!kIsPlanar<blocks::F>) list.push_back(Format::F);
  SPILLWAY_FORMATS(SPILLWAY_ENTRY)
#undef SPILLWAY_ENTRY
  return list;
}

template <class Value>
[[noreturn]] void refuse(std::string_view what, const Value& value) {
  std::string known;
  for (Format format : gguf_formats())
    known += concat(known.empty() ? "" : ", ", format, " (", int(format), ")");
  fail(what, " is ", value, ", which is not a supported weight format; those are ", known);
}

}  // namespace

Format format_from_id(int64_t id, std::string_view what) {
  for (Format format : gguf_formats()) {
    if (static_cast<int>(format) == id) return format;
  }
  refuse(what, id);
}

Format format_from_name(std::string_view name, std::string_view what) {
  for (Format format : gguf_formats()) {
    if (concat(format) == name) return format;
  }
  refuse(what, concat('\'', name, '\''));
}

std::ostream& operator<<(std::ostream& out, Format format) {
  return out << visit(format, []<class F>(F) { return F::kName; });
}

}  // namespace spillway
