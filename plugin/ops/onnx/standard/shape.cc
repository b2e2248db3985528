// Operators that read or change a shape and leave the elements in their order.
#include <algorithm>

#include "cuda/onnx/standard/generate.h"
#include "ops/onnx/standard/contract.h"
#include "ops/onnx/standard/list.h"

namespace spillway::ops {
namespace {

class View : public Kernel {
 public:
  explicit View(const Node& node) { check_types(node, is_sized); }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    copy_whole(context, context.output(0, reshape(input.shape, context)), input);
  }

 private:
  virtual Shape reshape(const Shape& input, Context&) const { return input; }
};

// As in inference: nothing is dropped, so `ratio` and `seed` have nothing to do.
class Dropout : public View {
 public:
  explicit Dropout(const Node& node) : View(node) {
    decline_unless(!node.input(2), "the input training_mode is not supported");
    check_type(node.output(1), cuda::kBool);
  }

  void run(Context& context) override {
    constexpr bool kKept = true;
    View::run(context);
    if (const Tensor mask = context.output(1, context.input(0).shape)) {
      cuda::fill(mask.data, mask.bytes(), pattern_of(&kKept, mask.type), context.stream());
    }
  }
};

class Flatten : public View {
 public:
  explicit Flatten(const Node& node) : View(node), axis_(node.int_attribute("axis").value_or(1)) {}

 private:
  Shape reshape(const Shape& input, Context&) const override {
    const int axis = axis_ == input.rank() ? input.rank() : resolve_axis(axis_, input.rank());
    return {input.product(0, axis), input.product(axis, input.rank())};
  }

  int64_t axis_;
};

class Reshape : public View {
 public:
  explicit Reshape(const Node& node) : View(node), allow_zero_(node.int_attribute("allowzero").value_or(0)) {}

 private:
  Shape reshape(const Shape& input, Context& context) const override {
    const Shape wanted = host_integers(context.input(1));
    const auto check = [&](bool holds) { require(holds, "cannot reshape ", input, " to ", wanted); };
    Shape shape = wanted;
    int64_t* open = nullptr;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == 0 && !allow_zero_) {
        check(axis < input.rank());
        shape[axis] = input[axis];
      } else if (shape[axis] < 0) {
        check(shape[axis] == -1 && !open);
        open = &(shape[axis] = 1);
      }
    }
    if (open) {
      check(shape.elements() > 0);
      *open = input.elements() / shape.elements();
    }
    check(shape.elements() == input.elements());
    return shape;
  }

  bool allow_zero_;
};

class Squeeze : public View {
 public:
  explicit Squeeze(const Node& node) : View(node), axes_(node, "axes", 1) {}

 private:
  Shape reshape(const Shape& input, Context& context) const override {
    const std::vector<int> axes = resolve_axes(axes_.read(context), input.rank());
    Shape shape;
    for (int axis = 0; axis < input.rank(); ++axis) {
      const bool dropped = axes.empty() ? input[axis] == 1 : std::ranges::count(axes, axis) > 0;
      require(!dropped || input[axis] == 1, "axis ", axis, " of ", input, " is not 1");
      if (!dropped) shape.push_back(input[axis]);
    }
    return shape;
  }

  Integers axes_;
};

class Unsqueeze : public View {
 public:
  explicit Unsqueeze(const Node& node) : View(node), axes_(node, "axes", 1) {}

 private:
  Shape reshape(const Shape& input, Context& context) const override {
    const Shape given = axes_.read(context);
    std::vector<int> axes = resolve_axes(given, input.rank() + given.rank());
    std::ranges::sort(axes);
    Shape shape = input;
    for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
    return shape;
  }

  Integers axes_;
};

class ShapeOf : public Kernel {
 public:
  explicit ShapeOf(const Node& node)
      : start_(node.int_attribute("start").value_or(0)), end_(node.int_attribute("end").value_or(INT64_MAX)) {
    check_types(node, is_sized);
  }

  void run(Context& context) override {
    const Shape shape = context.input(0).shape;
    const int64_t start = clamp_index(start_, shape.rank(), 0, shape.rank());
    const int64_t count = clamp_index(end_, shape.rank(), start, shape.rank()) - start;
    std::copy_n(shape.begin() + start, count, context.output(0, {count}).as<int64_t>());
  }

 private:
  int64_t start_, end_;
};

class Size : public Kernel {
 public:
  explicit Size(const Node& node) { check_types(node, is_sized); }

  void run(Context& context) override {
    *context.output(0, {}).as<int64_t>() = context.input(0).shape.elements();
  }
};

}  // namespace

void add_shape_operators(std::vector<Operator>& list) {
  for (const Operator& view :
       {standard<View>("Identity"), standard<Dropout>("Dropout", 7), standard<Flatten>("Flatten"),
        standard<Reshape>("Reshape", 5, {1}), standard<Squeeze>("Squeeze", 1, {1}),
        standard<Unsqueeze>("Unsqueeze", 1, {1})}) {
    list.emplace_back(view).aliases = {{0, 0}};
  }
  list.emplace_back(standard<ShapeOf>("Shape")).host_outputs = {0};
  list.emplace_back(standard<Size>("Size")).host_outputs = {0};
}

}  // namespace spillway::ops
