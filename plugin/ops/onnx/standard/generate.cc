// Operators that make a tensor from a few numbers on the host.
#include "cuda/onnx/standard/generate.h"

#include <algorithm>
#include <cmath>

#include "ops/onnx/standard/contract.h"
#include "ops/onnx/standard/list.h"

namespace spillway::ops {
namespace {

class ConstantOfShape : public Kernel {
 public:
  explicit ConstantOfShape(const Node& node) {
    check_type(node.output(0), cuda::kAnyType);
    const std::optional<Literal> value = node.tensor_attribute("value");
    require(!value || value->shape.elements() == 1, "value must be one number");
    if (value) pattern_ = pattern_of(value->bytes.data(), value->type);
  }

  void run(Context& context) override {
    const Tensor output = checked_output(context, host_integers(context.input(0)));
    cuda::fill(output.data, output.bytes(), pattern_, context.stream());
  }

 private:
  uint64_t pattern_ = 0;
};

class EyeLike : public Kernel {
 public:
  explicit EyeLike(const Node& node) : diagonal_(node.int_attribute("k").value_or(0)) {
    check_types(node, is_sized);
    check_type(node.output(0), cuda::kAnyType);
  }

  void run(Context& context) override {
    const Shape shape = context.input(0).shape;
    require(shape.rank() == 2, "the input must be a matrix, got ", shape);
    const Tensor output = context.output(0, shape);
    const int64_t diagonal = std::clamp(diagonal_, -shape[0], shape[1]);
    const int64_t row = std::max<int64_t>(-diagonal, 0), column = std::max<int64_t>(diagonal, 0);
    const int64_t count = std::min(shape[0] - row, shape[1] - column);
    void* const first = Window(output).slice(0, row, count).slice(1, column, count).data();
    cuda::fill(output.data, output.bytes(), 0, context.stream());
    cuda::generate(cuda::Progression<int64_t>{first, output.type, count, shape[1] + 1, 1, 0},
                   context.stream());
  }

 private:
  int64_t diagonal_;
};

// Each element is computed from its index and rounded once, which no `stash_type` improves on.
class Range : public Kernel {
 public:
  explicit Range(const Node& node) : type_(node.input(0).type) { check_type(node.input(0), cuda::kNumbers); }

  void run(Context& context) override {
    cuda::has(cuda::kReals, type_) ? generate(context, host_real) : generate(context, host_integer);
  }

 private:
  template <class Number>
  void generate(Context& context, Number (*read)(const Tensor&, const char*)) const {
    const Number start = read(context.input(0), "start"), limit = read(context.input(1), "limit"),
                 delta = read(context.input(2), "delta");
    require(delta != 0, "delta is 0");
    const auto steps = count_steps(start, limit, delta);
    require(steps < INT64_MAX, "from ", start, " to ", limit, " by ", delta, " is too long a range");
    const int64_t count = steps > 0 ? static_cast<int64_t>(steps) : 0;
    cuda::generate(
        cuda::Progression<Number>{checked_output(context, {count}).data, type_, count, 1, start, delta},
        context.stream());
  }

  double count_steps(double start, double limit, double delta) const {
    return std::ceil((is_float(type_) ? static_cast<float>(limit - start) : limit - start) / delta);
  }

  static __int128_t count_steps(int64_t start, int64_t limit, int64_t delta) {
    return (__int128_t{limit} - start + delta - (delta > 0 ? 1 : -1)) / delta;
  }

  DType type_;
};

class OneHot : public Kernel {
 public:
  explicit OneHot(const Node& node) : axis_(node.int_attribute("axis").value_or(-1)) {
    for (const Value& input : node.inputs) check_type(input, cuda::kAnyType);
  }

  void run(Context& context) override {
    const Tensor indices = context.input(0), values = context.input(2);
    const int64_t depth = host_integer(context.input(1), "depth");
    require(depth > 0, "depth must be positive, got ", depth);
    require(values.shape.elements() == 2, "values must be two numbers, got the shape ", values.shape);
    const int axis = resolve_axis(axis_, indices.shape.rank() + 1), bytes = size_of(values.type);
    Shape shape = indices.shape;
    shape.insert(shape.begin() + axis, depth);
    const Tensor output = checked_output(context, shape);
    cuda::fill(output.data, output.bytes(), pattern_of(values.data, values.type), context.stream());
    cuda::mark({.indices = converted(context, indices, DType::i64).as<int64_t>(),
                .output = output.data,
                .element_bytes = bytes,
                .outer = shape.product(0, axis),
                .depth = depth,
                .inner = shape.product(axis + 1, shape.rank()),
                .pattern = pattern_of(values.as<char>() + bytes, values.type)},
               context.stream());
  }

 private:
  int64_t axis_;
};

}  // namespace

void add_generating_operators(std::vector<Operator>& list) {
  list.push_back(standard<ConstantOfShape>("ConstantOfShape", 9, {0}));
  list.push_back(standard<EyeLike>("EyeLike", 9));
  list.push_back(standard<Range>("Range", 11, {0, 1, 2}));
  list.push_back(standard<OneHot>("OneHot", 9, {1, 2}));
}

}  // namespace spillway::ops
