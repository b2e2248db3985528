// Errors are thrown inside the plugin and become a status at each C entry point.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

namespace spillway {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A valid node that this provider does not run. It is declined, where an Error fails the session.
class Unsupported : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

// The message names the rule and the value received. Callers further out add the node or the file.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

template <class... Parts>
void decline_unless(bool supported, const Parts&... parts) {
  if (!supported) throw Unsupported(concat(parts...));
}

template <class To, class From>
To narrow(From value, const char* what) {
  require(std::in_range<To>(value), what, " is out of range: ", value);
  return static_cast<To>(value);
}

inline int64_t checked_product(int64_t a, int64_t b, const char* what) {
  int64_t product;
  require(!__builtin_mul_overflow(a, b, &product), what, " overflows: ", a, " x ", b);
  return product;
}

}  // namespace spillway
