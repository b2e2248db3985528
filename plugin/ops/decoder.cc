#include "ops/decoder.h"

#include <algorithm>

namespace spillway::ops {

void check_types(const Node& node, bool (*supported)(DType), std::initializer_list<int> others) {
  const Value& first = node.input(0);
  decline_unless(supported(first.type), "there is no GPU kernel for ", first.type);
  for (const int index : others) {
    const Value& other = node.input(index);
    decline_unless(!other || other.type == first.type, other.name, " is ", other.type, " while ", first.name,
                   " is ", first.type);
  }
}

int resolve_axis(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank, "axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Broadcast broadcast(const Shape& a, const Shape& b) {
  Broadcast result{Shape(std::max(a.size(), b.size()))};
  cuda::Offsets stride{1, 1};
  for (int back = 1; back <= result.shape.rank(); ++back) {
    const int64_t x = back <= a.rank() ? a.end()[-back] : 1, y = back <= b.rank() ? b.end()[-back] : 1;
    require(x == y || x == 1 || y == 1, "shapes ", a, " and ", b, " do not broadcast");
    const int64_t extent = result.shape.end()[-back] = x == 1 ? y : x;
    result.walk.wrap(extent, {x == 1 ? 0 : stride.a, y == 1 ? 0 : stride.b});
    stride = {stride.a * x, stride.b * y};
  }
  return result;
}

}  // namespace spillway::ops
