#include "ops/onnx/standard/contract.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "cuda/onnx/rearrange.h"
#include "cuda/onnx/standard/map.h"

namespace spillway::ops {
namespace {

template <class Number>
Number host_number(const Tensor& tensor, const char* name) {
  require(tensor && tensor.shape.elements() == 1, name, " must be one number, got the shape ", tensor.shape);
  const auto* bytes = tensor.as<uint8_t>();
  if (cuda::has(cuda::kReals, tensor.type)) {
    const double real = is_float(tensor.type) ? load_number(bytes, tensor.type, 0) : load_bits<double>(bytes);
    require(!std::is_integral_v<Number> || std::abs(real) < 0x1p63, name, " is out of range: ", real);
    return static_cast<Number>(real);
  }
  const int spare = 64 - 8 * size_of(tensor.type);
  const uint64_t bits = pattern_of(bytes, tensor.type);
  return static_cast<Number>(cuda::has(cuda::kSigned, tensor.type) ? static_cast<int64_t>(bits) >> spare
                                                                   : narrow<int64_t>(bits >> spare, name));
}

}  // namespace

void check_type(const Value& value, cuda::TypeSet types) {
  decline_unless(!value || cuda::has(types, value.type), "there is no GPU kernel for ", value.type);
}

double host_real(const Tensor& tensor, const char* name) { return host_number<double>(tensor, name); }
int64_t host_integer(const Tensor& tensor, const char* name) { return host_number<int64_t>(tensor, name); }

uint64_t pattern_of(const void* element, DType type) {
  uint8_t bytes[sizeof(uint64_t)];
  for (size_t i = 0; i < sizeof bytes; ++i)
    bytes[i] = static_cast<const uint8_t*>(element)[i % size_of(type)];
  return load_bits<uint64_t>(bytes);
}

Shape first_axes(int count) {
  Shape axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

int64_t checked_sum(int64_t a, int64_t b) {
  int64_t sum;
  require(!__builtin_add_overflow(a, b, &sum), "a dimension overflows: ", a, " + ", b);
  return sum;
}

Tensor checked_output(Context& context, const Shape& shape) {
  for (const int64_t extent : shape) require(extent >= 0, "a dimension of the output is ", extent);
  checked_product(shape.elements(), sizeof(int64_t), "a tensor's size");
  return context.output(0, shape);
}

Tensor scratch_tensor(Context& context, DType type, const Shape& shape) {
  const int64_t bytes = checked_product(shape.elements(), size_of(type), "a tensor's size");
  return {bytes > 0 ? context.scratch(bytes) : nullptr, type, shape};
}

Window::Window(Tensor dense) : tensor(std::move(dense)), strides(tensor.shape.size()) {
  for (int axis = 0; axis < tensor.shape.rank(); ++axis)
    strides[axis] = tensor.shape.product(axis + 1, tensor.shape.rank());
}

Window& Window::slice(int axis, int64_t start, int64_t count, int64_t step) {
  if (count > 0) offset += start * strides[axis];
  if (count > 1) strides[axis] *= step;
  tensor.shape[axis] = count;
  return *this;
}

Window& Window::permute(const std::vector<int>& order) {
  const Window before = *this;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    tensor.shape[axis] = before.tensor.shape[order[axis]];
    strides[axis] = before.strides[order[axis]];
  }
  return *this;
}

Window& Window::expand(const Shape& shape) {
  require(common_shape(tensor.shape, shape) == shape, tensor.shape, " does not broadcast to ", shape);
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    if (tensor.shape[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), shape.size() - strides.size(), 0);
  tensor.shape = shape;
  return *this;
}

void copy(Context& context, const Window& to, const Window& from) {
  const Shape& shape = from.tensor.shape;
  if (shape.elements() == 0) return;
  cuda::Walk walk;
  for (int axis = shape.rank(); axis-- > 0;) walk.wrap(shape[axis], {from.strides[axis], to.strides[axis]});
  cuda::copy_strided(to.data(), from.data(), size_of(from.tensor.type), walk, context.stream());
}

void copy_whole(Context& context, const Tensor& to, const Tensor& from) {
  if (to.data != from.data) cuda::copy(to.data, from.data, from.bytes(), context.stream());
}

Shape common_shape(const Shape& a, const Shape& b) { return a == b ? a : broadcast(a, b).shape; }

void map(Context& context, cuda::Formula formula, const Tensor& output, std::span<const Window> inputs,
         cuda::Constants constants) {
  constants.fault = context.fault();
  cuda::Map problem{formula, constants, output.data, output.type};
  for (Window input : inputs) {
    input.expand(output.shape);
    cuda::Map::Operand& operand = problem.operands[problem.inputs++];
    operand = {input.data(), input.tensor.type, size_of(input.tensor.type)};
    for (int axis = output.shape.rank(); axis-- > 0;)
      operand.walk.wrap(output.shape[axis], {input.strides[axis], 0});
  }
  cuda::map(problem, context.stream());
}

Tensor converted(Context& context, const Tensor& input, DType type) {
  if (input.type == type) return input;
  const Tensor result = scratch_tensor(context, type, input.shape);
  map(context, cuda::Formula::Cast, result, std::array{Window(input)});
  return result;
}

}  // namespace spillway::ops
