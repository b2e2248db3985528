// A graph node as an operator's contract sees it, free of ONNX Runtime's types.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"
#include "base/os.h"

namespace spillway::ops {

// In a node's declared shapes, a dimension that is not known is negative.
struct Shape : std::vector<int64_t> {
  using std::vector<int64_t>::vector;

  int rank() const { return static_cast<int>(size()); }
  int64_t product(int begin, int end) const;  // throws on overflow
  int64_t elements() const { return product(0, rank()); }
};

std::ostream& operator<<(std::ostream& out, const Shape& shape);

// An input or output as the graph declares it.
struct Value {
  std::string name;  // empty where an optional one is left out
  DType type = DType::undefined;
  std::optional<Shape> shape;
  bool constant = false;
  // A constant host input's bytes, from kernel creation until the session ends. While partitioning, only a
  // vector of int32 has them.
  const void* host_data = nullptr;
  std::optional<os::FileRegion> file;  // a constant's external data, where it has any

  explicit operator bool() const { return !name.empty(); }
};

// A tensor attribute.
struct Literal {
  DType type = DType::undefined;
  Shape shape;
  std::vector<uint8_t> bytes;
};

class Node {
 public:
  std::string name;  // its first output's name where it has none
  std::string type;
  int version = 0;  // the opset in which this form of the operator appeared
  std::vector<Value> inputs, outputs;

  // An absent Value past the end of the list.
  const Value& input(size_t index) const;
  const Value& output(size_t index) const;

  // Empty where the attribute is absent.
  virtual std::optional<int64_t> int_attribute(const char* key) const = 0;
  virtual std::optional<float> float_attribute(const char* key) const = 0;
  virtual std::optional<std::string> string_attribute(const char* key) const = 0;
  virtual std::optional<std::vector<int64_t>> ints_attribute(const char* key) const = 0;
  virtual std::optional<std::vector<float>> floats_attribute(const char* key) const = 0;
  virtual std::optional<std::vector<std::string>> strings_attribute(const char* key) const = 0;
  virtual std::optional<Literal> tensor_attribute(const char* key) const = 0;

  // Known while partitioning only: ONNX Runtime does not list them at kernel creation.
  virtual std::vector<std::string> attribute_names() const = 0;

  virtual ~Node() = default;
};

}  // namespace spillway::ops
