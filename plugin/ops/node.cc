#include "ops/node.h"

namespace spillway::ops {
namespace {

const Value kAbsent;

}  // namespace

int64_t Shape::product(int begin, int end) const {
  int64_t count = 1;
  for (int axis = begin; axis < end; ++axis) count = checked_product(count, (*this)[axis], "a tensor's size");
  return count;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) {
    out << (axis ? ", " : "") << (shape[axis] < 0 ? "?" : std::to_string(shape[axis]));
  }
  return out << ']';
}

const Value& Node::input(size_t index) const { return index < inputs.size() ? inputs[index] : kAbsent; }
const Value& Node::output(size_t index) const { return index < outputs.size() ? outputs[index] : kAbsent; }

}  // namespace spillway::ops
