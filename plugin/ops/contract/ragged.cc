#include "ops/contract/ragged.h"

namespace spillway::ops {

Value rows_of(const Node& node, DType type, int64_t width) {
  const std::optional<Shape>& first = node.input(0).shape;
  return {.type = type, .shape = Shape{first && !first->empty() ? first->front() : -1, width}};
}

DType activation_type(DType type, const Session& session) {
  const bool on_cpu = session.device() == Device::cpu;
  require(on_cpu ? type == DType::f32 : is_half(type), "activations must be ",
          on_cpu ? "float32 on the CPU" : "float16 or bfloat16 on the GPU", ", not ", type);
  return type;
}

DType type_attribute(const Node& node, const char* name) {
  const auto type = static_cast<DType>(ranged_attribute(node, name, static_cast<int>(DType::f32), 0, 64));
  require(is_float(type), name, " must name float32, float16 or bfloat16");
  return type;
}

void require_type(const Node& node, DType type, std::initializer_list<int> inputs) {
  for (const int index : inputs) {
    const Value& input = node.input(index);
    require(!input || input.type == type, input.name, " must be ", type, ", not ", input.type);
  }
}

int rows_in(const Tensor& tensor, const char* name) {
  require(tensor.shape.rank() == 2, name, " must have 2 dimensions, got ", tensor.shape);
  return limited(tensor.shape[0], 0, 1 << 20, "the number of tokens");
}

void bind_states(const Tensor& states, int offset, int64_t floats, problems::Slots& slots) {
  slots.count = rows_in(states, "states");
  slots.stride = states.shape[1];
  require(slots.count > 0 && offset + floats <= slots.stride && (offset | slots.stride) % 4 == 0,
          "states of ", states.shape, " cannot hold ", floats, " aligned floats from ", offset);
  slots.data = states.as<float>() + offset;
}

Columns::Columns(const Node& node, const char* attribute) {
  constexpr int kWidest = 1 << 20;
  const std::vector<int64_t> values = node.ints_attribute(attribute).value_or(std::vector<int64_t>{});
  require(values.size() == 4, attribute,
          " must hold the first column, the groups, their size and their step");
  first = limited(values[0], 0, kWidest, attribute);
  size = limited(values[2], 1, kWidest, attribute);
  step = limited(values[3], size, kWidest, attribute);
  groups = limited(values[1], 1, kWidest / step, attribute);
}

problems::View Columns::in(const Tensor& tensor, int rows, const char* name) const {
  const int end = first + (groups - 1) * step + size;
  require(rows_in(tensor, name) == rows && tensor.shape[1] >= end, name, " must be [", rows, ", at least ",
          end, "], got ", tensor.shape);
  return {tensor.as<uint8_t>() + first * size_of(tensor.type), narrow<int>(tensor.shape[1], name), step};
}

}  // namespace spillway::ops
