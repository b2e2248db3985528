// Operators that copy elements into another order.
#include <algorithm>

#include "ops/onnx/standard/contract.h"
#include "ops/onnx/standard/list.h"

namespace spillway::ops {
namespace {

void emit(Context& context, int output, const Window& from) {
  if (const Tensor to = context.output(output, from.tensor.shape)) copy(context, to, from);
}

// The elements of `from`, in its order, become an output of another shape.
void emit_as(Context& context, const Shape& shape, const Window& from) {
  copy(context, Window(checked_output(context, shape), from.tensor.shape), from);
}

class Transpose : public Kernel {
 public:
  explicit Transpose(const Node& node) : order_(node.ints_attribute("perm")) { check_types(node, is_sized); }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const int rank = input.shape.rank();
    require(!order_ || std::ssize(*order_) == rank, "perm must have ", rank, " entries");
    std::vector<int> order = resolve_axes(order_.value_or(first_axes(rank)), rank);
    if (!order_) std::ranges::reverse(order);
    emit(context, 0, Window(input).permute(order));
  }

 private:
  std::optional<std::vector<int64_t>> order_;
};

class Slice : public Kernel {
 public:
  explicit Slice(const Node& node)
      : starts_(node, "starts", 1), ends_(node, "ends", 2), axes_(node, "axes", 3) {
    check_types(node, is_sized);
  }

  void run(Context& context) override {
    Window window(context.input(0));
    const Shape starts = starts_.read(context), ends = ends_.read(context);
    Shape given = axes_.read(context);
    if (given.empty()) given = first_axes(starts.rank());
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
    emit(context, 0, window);
  }

 private:
  Integers starts_, ends_, axes_;
};

class Expand : public Kernel {
 public:
  explicit Expand(const Node& node) { check_types(node, is_sized); }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const Tensor output = checked_output(context, common_shape(input.shape, host_integers(context.input(1))));
    copy(context, output, Window(input).expand(output.shape));
  }
};

class Tile : public Kernel {
 public:
  explicit Tile(const Node& node) { check_types(node, is_sized); }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const Shape repeats = host_integers(context.input(1));
    require(repeats.size() == input.shape.size(), "repeats must be ", input.shape.size(), " numbers, got ",
            repeats.size());
    Shape shape, once, repeated;
    for (int axis = 0; axis < input.shape.rank(); ++axis) {
      require(repeats[axis] >= 0, "a number of repeats is ", repeats[axis]);
      shape.push_back(checked_product(repeats[axis], input.shape[axis], "a dimension"));
      once.insert(once.end(), {1, input.shape[axis]});
      repeated.insert(repeated.end(), {repeats[axis], input.shape[axis]});
    }
    emit_as(context, shape, Window(input, once).expand(repeated));
  }
};

// DepthToSpace and SpaceToDepth.
class Blocks : public Kernel {
 public:
  explicit Blocks(const Node& node)
      : side_(limited(node.int_attribute("blocksize").value_or(0), 1, INT32_MAX, "blocksize")),
        to_space_(node.type == "DepthToSpace"),
        channels_first_(choice<bool>(node, "mode", {{"DCR", false}, {"CRD", true}})) {
    check_types(node, is_sized);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const Shape& shape = input.shape;
    const int64_t area = side_ * side_;
    require(shape.rank() == 4 &&
                (to_space_ ? shape[1] % area == 0 : shape[2] % side_ == 0 && shape[3] % side_ == 0),
            "an image of ", shape, " does not divide into blocks of ", side_);
    const int64_t batch = shape[0], channels = shape[1] / (to_space_ ? area : 1);
    const int64_t height = shape[2] / (to_space_ ? 1 : side_), width = shape[3] / (to_space_ ? 1 : side_);
    // In space the axes are batch, channel, row of blocks, row in the block, and the same two for columns.
    const Shape in_space{batch, channels, height, side_, width, side_};
    const std::vector<int> order =
        channels_first_ ? std::vector{0, 1, 3, 5, 2, 4} : std::vector{0, 3, 5, 1, 2, 4};
    const Shape in_depth = Window(input, in_space).permute(order).tensor.shape;
    if (!to_space_) {
      return emit_as(context, {batch, checked_product(channels, area, "a dimension"), height, width},
                     Window(input, in_space).permute(order));
    }
    std::vector<int> inverse(order.size());
    for (int axis = 0; axis < std::ssize(order); ++axis) inverse[order[axis]] = axis;
    emit_as(context, {batch, channels, in_space.product(2, 4), in_space.product(4, 6)},
            Window(input, in_depth).permute(inverse));
  }

 private:
  int64_t side_;
  bool to_space_, channels_first_;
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
      shape[axis] = checked_sum(shape[axis], part[axis]);
    }
    const Window output(context.output(0, shape));
    int64_t start = 0;
    for (int i = 0; i < inputs_; ++i) {
      const Tensor part = context.input(i);
      copy(context, Window(output).slice(axis, start, part.shape[axis]), part);
      start += part.shape[axis];
    }
  }
};

class Split : public AlongAxis {
 public:
  explicit Split(const Node& node)
      : AlongAxis(node), sizes_(node, "split", 1), uneven_(node.int_attribute("num_outputs")) {
    require(!uneven_ || node.int_attribute("num_outputs") == outputs_,
            "num_outputs must be the number of outputs, ", outputs_);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const int axis = axis_of(input);
    const int64_t size = input.shape[axis];
    Shape sizes = sizes_.read(context);
    require(!uneven_ || sizes.empty(), "num_outputs excludes the input split, got ", sizes);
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
      emit(context, i, Window(input).slice(axis, start, sizes[i]));
    }
    check(start == size);
  }

 private:
  Integers sizes_;
  bool uneven_;  // the last part may be smaller
};

}  // namespace

void add_rearranging_operators(std::vector<Operator>& list) {
  list.push_back(standard<Transpose>("Transpose"));
  list.push_back(standard<Slice>("Slice", 1, {1, 2, 3, 4}));
  list.push_back(standard<Expand>("Expand", 8, {1}));
  list.push_back(standard<Tile>("Tile", 6, {1}));
  list.push_back(standard<Blocks>("DepthToSpace"));
  list.push_back(standard<Blocks>("SpaceToDepth"));
  list.push_back(standard<Concat>("Concat", 4));
  list.push_back(standard<Split>("Split", 2, {1}));
}

}  // namespace spillway::ops
