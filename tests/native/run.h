#pragma once

#include <cstdio>
#include <functional>
#include <initializer_list>
#include <string_view>

#include "base/error.h"

namespace spillway {

// The exit code of a test program. A test fails by throwing.
inline int run_tests(std::initializer_list<std::function<void()>> tests) try {
  for (const auto& test : tests) test();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

inline void require_error(std::string_view part, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    return require(std::string_view(error.what()).find(part) != std::string_view::npos, "'", error.what(),
                   "' lacks '", part, "'");
  }
  fail("no error with '", part, "'");
}

}  // namespace spillway
