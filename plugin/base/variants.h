// Which variants of the kernels a node has launched, for the verbose log.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace spillway {

// Distinct names in the order of their first use, then empty ones.
using Variants = std::array<std::string_view, 4>;

inline thread_local Variants noted_variants;

// `name` lasts as long as the process.
inline void note_variant(std::string_view name) {
  const auto place =
      std::ranges::find_if(noted_variants, [&](auto old) { return old.empty() || old == name; });
  if (place != noted_variants.end()) *place = name;
}

}  // namespace spillway
