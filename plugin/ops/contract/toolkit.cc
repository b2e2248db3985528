#include "ops/contract/toolkit.h"

#include <algorithm>

#include "cpu/isa.h"

namespace spillway::ops {

void announce_cpu_kernels(const Node& node, const Session& session) {
  session.log()(Severity::info, concat(node.type, " '", node.name, "': CPU kernels use ", cpu::isa_name()));
}

void check_types(const Node& node, bool (*supported)(DType), std::initializer_list<int> others) {
  const Value& first = node.input(0);
  decline_unless(supported(first.type), "there is no GPU kernel for ", first.type);
  for (const int index : others) {
    const Value& other = node.input(index);
    decline_unless(!other || other.type == first.type, other.name, " is ", other.type, " while ", first.name,
                   " is ", first.type);
  }
}

void decline_extensions(const Node& node, size_t inputs, size_t outputs,
                        std::initializer_list<std::string_view> attributes) {
  for (const std::string& name : node.attribute_names()) {
    decline_unless(std::ranges::count(attributes, name) > 0, "the attribute ", name, " is not supported");
  }
  for (size_t index = inputs; index < node.inputs.size(); ++index) {
    decline_unless(!node.input(index), "input ", index, " is not supported");
  }
  for (size_t index = outputs; index < node.outputs.size(); ++index) {
    decline_unless(!node.output(index), "output ", index, " is not supported");
  }
}

bool flag(const Node& node, const char* name, bool otherwise) {
  const int64_t value = node.int_attribute(name).value_or(otherwise);
  require(value == 0 || value == 1, name, " must be 0 or 1, got ", value);
  return value == 1;
}

int ranged_attribute(const Node& node, const char* name, int fallback, int least, int most) {
  return limited(node.int_attribute(name).value_or(fallback), least, most, name);
}

int choice(const Node& node, const char* name, const std::vector<std::string_view>& words) {
  const std::optional<std::string> given = node.string_attribute(name);
  const auto found = given ? std::ranges::find(words, *given) : words.begin();
  if (found != words.end()) return found - words.begin();
  std::string known;
  for (const std::string_view word : words) known += concat(known.empty() ? "" : ", ", word);
  fail(name, " must be one of ", known, "; got ", *given);
}

void* data_of(const Tensor& tensor, const char* name, const Shape& shape) {
  require(!tensor || tensor.shape == shape, name, " must be ", shape, ", got ", tensor.shape);
  return tensor.data;
}

int resolve_axis(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank, "axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> resolve_axes(const std::vector<int64_t>& axes, int rank) {
  std::vector<int> resolved;
  for (const int64_t given : axes) {
    const int axis = resolve_axis(given, rank);
    require(std::ranges::count(resolved, axis) == 0, "axis ", axis, " is given twice");
    resolved.push_back(axis);
  }
  return resolved;
}

int64_t clamp_index(int64_t index, int64_t size, int64_t least, int64_t most) {
  return std::clamp(index < 0 ? index + size : index, least, most);
}

int limited(int64_t value, int least, int most, const char* what) {
  require(value >= least && value <= most, what, " must be from ", least, " to ", most, ", got ", value);
  return static_cast<int>(value);
}

Shape host_integers(const Tensor& tensor) {
  const int64_t count = tensor ? tensor.shape.elements() : 0;
  if (tensor.type == DType::i32) return Shape(tensor.as<int32_t>(), tensor.as<int32_t>() + count);
  return Shape(tensor.as<int64_t>(), tensor.as<int64_t>() + count);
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
