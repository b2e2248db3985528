// Operators that copy elements into another order.
#include "cuda/rearrange.h"

#include <algorithm>
#include <numeric>

#include "ops/decoder.h"

namespace spillway::ops {
namespace {

// A tensor's elements, or some of them, under other axes.
struct Window {
  Tensor tensor;
  Shape strides;
  int64_t offset = 0;

  explicit Window(Tensor dense) : tensor(std::move(dense)) {
    for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
      strides.push_back(tensor.shape.product(axis + 1, tensor.shape.rank()));
    }
  }

  Window& slice(int axis, int64_t start, int64_t count, int64_t step = 1) {
    if (count > 0) offset += start * strides[axis];
    if (count > 1) strides[axis] *= step;
    tensor.shape[axis] = count;
    return *this;
  }

  char* data() const { return tensor.as<char>() + offset * size_of(tensor.type); }
};

void copy(const Window& to, const Window& from, Context& context) {
  const Shape& shape = from.tensor.shape;
  if (shape.elements() == 0) return;
  cuda::Walk walk;
  for (int axis = shape.rank(); axis-- > 0;) walk.wrap(shape[axis], {from.strides[axis], to.strides[axis]});
  cuda::copy_strided(to.data(), from.data(), size_of(from.tensor.type), walk, context.stream());
}

void emit(int output, const Window& from, Context& context) {
  if (const Tensor to = context.output(output, from.tensor.shape)) copy(Window(to), from, context);
}

Shape first_axes(int count) {
  Shape axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

class Transpose : public Kernel {
 public:
  explicit Transpose(const Node& node) : order_(node.ints_attribute("perm")) { check_types(node, is_sized); }

  void run(Context& context) override {
    const Window input(context.input(0));
    const int rank = input.tensor.shape.rank();
    require(!order_ || std::ssize(*order_) == rank, "perm must have ", rank, " entries");
    const std::vector<int> order = order_ ? resolve_axes(*order_, rank) : std::vector<int>{};
    Window permuted = input;
    for (int axis = 0; axis < rank; ++axis) {
      const int source = order_ ? order[axis] : rank - 1 - axis;
      permuted.tensor.shape[axis] = input.tensor.shape[source];
      permuted.strides[axis] = input.strides[source];
    }
    emit(0, permuted, context);
  }

 private:
  std::optional<std::vector<int64_t>> order_;
};

class Slice : public Kernel {
 public:
  explicit Slice(const Node& node) { check_types(node, is_sized); }

  void run(Context& context) override {
    Window window(context.input(0));
    const Shape starts = host_integers(context.input(1)), ends = host_integers(context.input(2));
    const Shape given = context.input(3) ? host_integers(context.input(3)) : first_axes(starts.rank());
    const Shape steps = context.input(4) ? host_integers(context.input(4)) : Shape(starts.size(), 1);
    require(ends.size() == starts.size() && given.size() == starts.size() && steps.size() == starts.size(),
            "starts, ends, axes and steps must have the same length");
    const std::vector<int> axes = resolve_axes(given, window.tensor.shape.rank());
    for (size_t i = 0; i < axes.size(); ++i) {
      const int64_t size = window.tensor.shape[axes[i]], step = steps[i];
      require(step != 0, "a step is 0");
      if (size == 0) continue;
      const int64_t most = step > 0 ? size : size - 1, sign = step > 0 ? 1 : -1;
      const int64_t start = clamp_index(starts[i], size, 0, most);
      const int64_t distance = clamp_index(ends[i], size, step > 0 ? 0 : -1, most) - start;
      window.slice(axes[i], start, distance * sign > 0 ? (distance - sign) / step + 1 : 0, step);
    }
    emit(0, window, context);
  }
};

// For the operators whose one shared attribute is `axis`.
class AlongAxis : public Kernel {
 public:
  explicit AlongAxis(const Node& node)
      : inputs_(std::ssize(node.inputs)),
        outputs_(std::ssize(node.outputs)),
        axis_(node.int_attribute("axis").value_or(0)) {
    check_types(node, is_sized);
  }

 protected:
  int axis_of(const Tensor& tensor) const { return resolve_axis(axis_, tensor.shape.rank()); }

  int inputs_, outputs_;

 private:
  int64_t axis_;
};

class Concat : public AlongAxis {
 public:
  using AlongAxis::AlongAxis;

  void run(Context& context) override {
    const Tensor first = context.input(0);
    const int axis = axis_of(first);
    Shape shape = first.shape;
    for (int i = 1; i < inputs_; ++i) {
      const Shape part = context.input(i).shape;
      Shape expected = first.shape;
      if (part.rank() == shape.rank()) expected[axis] = part[axis];
      require(part == expected, "cannot join ", first.shape, " and ", part, " along axis ", axis);
      require(!__builtin_add_overflow(shape[axis], part[axis], &shape[axis]), "the joined axis overflows");
    }
    const Window output(context.output(0, shape));
    int64_t start = 0;
    for (int i = 0; i < inputs_; ++i) {
      const Tensor part = context.input(i);
      copy(Window(output).slice(axis, start, part.shape[axis]), Window(part), context);
      start += part.shape[axis];
    }
  }
};

class Split : public AlongAxis {
 public:
  explicit Split(const Node& node) : AlongAxis(node), uneven_(node.int_attribute("num_outputs")) {
    require(!uneven_ || (node.int_attribute("num_outputs") == outputs_ && !node.input(1)),
            "num_outputs must be the number of outputs, ", outputs_, ", and excludes the input split");
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const int axis = axis_of(input);
    const int64_t size = input.shape[axis];
    Shape sizes = host_integers(context.input(1));
    if (sizes.empty()) {
      sizes.assign(outputs_, ceil_div(size, outputs_));
      if (uneven_) sizes.back() = size - sizes[0] * (outputs_ - 1);
    }
    const auto check = [&](bool holds) {
      require(holds, "cannot split ", size, " into ", outputs_, " parts of ", sizes);
    };
    check(sizes.rank() == outputs_);
    int64_t start = 0;
    for (int i = 0; i < outputs_; start += sizes[i++]) {
      check(sizes[i] >= 0 && sizes[i] <= size - start);
      emit(i, Window(input).slice(axis, start, sizes[i]), context);
    }
    check(start == size);
  }

 private:
  bool uneven_;  // the last part may be smaller
};

class Gather : public AlongAxis {
 public:
  using AlongAxis::AlongAxis;

  void run(Context& context) override {
    const Tensor data = context.input(0), indices = context.input(1);
    const int axis = axis_of(data);
    Shape shape = data.shape;
    shape.insert(shape.erase(shape.begin() + axis), indices.shape.begin(), indices.shape.end());
    cuda::gather(
        cuda::Gather{.data = data.data,
                     .indices = indices.data,
                     .index_type = indices.type,
                     .output = context.output(0, shape).data,
                     .outer = data.shape.product(0, axis),
                     .entries = data.shape[axis],
                     .entry_bytes = data.shape.product(axis + 1, data.shape.rank()) * size_of(data.type),
                     .count = indices.shape.elements(),
                     .fault = context.fault()},
        context.stream());
  }
};

}  // namespace

void add_rearranging_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<Transpose>({"", "Transpose"}));
  list.push_back(
      with_kernel<Slice>({.domain = "", .name = "Slice", .first_version = 10, .host_inputs = {1, 2, 3, 4}}));
  list.push_back(with_kernel<Concat>({"", "Concat", 4}));
  list.push_back(
      with_kernel<Split>({.domain = "", .name = "Split", .first_version = 13, .host_inputs = {1}}));
  list.push_back(with_kernel<Gather>({"", "Gather"}));
}

}  // namespace spillway::ops
