// Operators that read or change a shape and leave the elements in their order.
#include <algorithm>

#include "ops/decoder.h"

namespace spillway::ops {
namespace {

class View : public Kernel {
 public:
  explicit View(const Node& node) { check_types(node, is_sized); }

  void run(Context& context) final {
    const Tensor input = context.input(0), output = context.output(0, reshape(input.shape, context));
    if (output.data != input.data) cuda::copy(output.data, input.data, input.bytes(), context.stream());
  }

 private:
  virtual Shape reshape(const Shape& input, Context&) const { return input; }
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
  using View::View;

 private:
  Shape reshape(const Shape& input, Context& context) const override {
    const std::vector<int> axes = resolve_axes(host_integers(context.input(1)), input.rank());
    Shape shape;
    for (int axis = 0; axis < input.rank(); ++axis) {
      const bool dropped = axes.empty() ? input[axis] == 1 : std::ranges::count(axes, axis) > 0;
      require(!dropped || input[axis] == 1, "axis ", axis, " of ", input, " is not 1");
      if (!dropped) shape.push_back(input[axis]);
    }
    return shape;
  }
};

class Unsqueeze : public View {
 public:
  using View::View;

 private:
  Shape reshape(const Shape& input, Context& context) const override {
    const Shape given = host_integers(context.input(1));
    std::vector<int> axes = resolve_axes(given, input.rank() + given.rank());
    std::ranges::sort(axes);
    Shape shape = input;
    for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
    return shape;
  }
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

template <class K>
Operator view(const char* name, int first_version, std::vector<int> host_inputs) {
  return with_kernel<K>({.domain = "",
                         .name = name,
                         .first_version = first_version,
                         .host_inputs = host_inputs,
                         .aliases = {{0, 0}}});
}

}  // namespace

void add_shape_operators(std::vector<Operator>& list) {
  list.push_back(view<View>("Identity", 1, {}));
  list.push_back(view<Reshape>("Reshape", 5, {1}));
  list.push_back(view<Squeeze>("Squeeze", 13, {1}));
  list.push_back(view<Unsqueeze>("Unsqueeze", 13, {1}));
  list.push_back(with_kernel<ShapeOf>({.domain = "", .name = "Shape", .host_outputs = {0}}));
}

}  // namespace spillway::ops
