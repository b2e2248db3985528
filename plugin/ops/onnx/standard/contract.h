// What the contracts of the standard operators share.
#pragma once

#include "cuda/onnx/standard/formulas.h"
#include "ops/contract/toolkit.h"

namespace spillway::ops {

// The entry of one of ONNX's own operators.
template <class K>
Operator standard(const char* name, int first_version = 1, std::vector<int> host_inputs = {}) {
  return with_kernel<K>(
      {.domain = "", .name = name, .first_version = first_version, .host_inputs = host_inputs});
}

// Declines the node unless the value is absent or has one of the types.
void check_type(const Value& value, cuda::TypeSet types);

// Integers that old opsets give as an attribute, and later ones as a host input.
class Integers {
 public:
  Integers(const Node& node, const char* attribute, int input)
      : fixed_(node.ints_attribute(attribute)), input_(input) {}

  // Empty where neither is given.
  Shape read(Context& context) const {
    return fixed_ ? Shape(fixed_->begin(), fixed_->end()) : host_integers(context.input(input_));
  }

 private:
  std::optional<std::vector<int64_t>> fixed_;
  int input_;
};

// The only element of a host input of any numeric type.
double host_real(const Tensor& tensor, const char* name);
int64_t host_integer(const Tensor& tensor, const char* name);

// The bytes of an element in host memory, repeated to fill a word.
uint64_t pattern_of(const void* element, DType type);

Shape first_axes(int count);
int64_t checked_sum(int64_t a, int64_t b);

// An output whose dimensions come from the values of inputs.
Tensor checked_output(Context& context, const Shape& shape);

Tensor scratch_tensor(Context& context, DType type, const Shape& shape);

// A tensor's elements, or some of them, under other axes.
struct Window {
  Tensor tensor;
  Shape strides;
  int64_t offset = 0;

  Window(Tensor dense);
  Window(const Tensor& dense, const Shape& shape) : Window({dense.data, dense.type, shape}) {}

  Window& slice(int axis, int64_t start, int64_t count, int64_t step = 1);
  Window& permute(const std::vector<int>& order);
  Window& expand(const Shape& shape);  // by NumPy's rule, in one direction

  char* data() const { return tensor.as<char>() + offset * size_of(tensor.type); }
};

void copy(Context& context, const Window& to, const Window& from);

// Does nothing where the two are one buffer.
void copy_whole(Context& context, const Tensor& to, const Tensor& from);

// NumPy's rule.
Shape common_shape(const Shape& a, const Shape& b);

// Each input is expanded to the output's shape.
void map(Context& context, cuda::Formula formula, const Tensor& output, std::span<const Window> inputs,
         cuda::Constants constants = {});

// `input` itself if it has that type, and otherwise a copy in scratch memory.
Tensor converted(Context& context, const Tensor& input, DType type);

// output[outer, indices, inner] = data[outer, index, inner]
void gather_along(Context& context, const Tensor& data, int axis, const Tensor& indices);

}  // namespace spillway::ops
