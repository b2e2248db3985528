// Gathers and scatters, and the copies that compute where each element comes from.
#include "cuda/onnx/standard/indexed.h"

#include <algorithm>

#include "ops/onnx/standard/contract.h"
#include "ops/onnx/standard/list.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

// The entries of `dense`, which is one of the other two, each span its axes from `axis` on.
cuda::Entries entries(Context& context, const Tensor& to, const Tensor& from, const Shape& dense, int axis,
                      uint64_t filler = 0) {
  const int64_t bytes = dense.product(axis, dense.rank()) * size_of(to.type);
  return {to.data, from.data, dense.product(0, axis), bytes, context.fault(), filler};
}

// What indices select from a tensor: its shape, the axis where an entry begins, and the way to each entry.
struct Selection {
  Shape shape;
  int entry_axis;
  cuda::Lookup lookup;
};

// Of GatherElements and ScatterElements.
Selection select_elements(const Tensor& data, const Tensor& indices, int64_t given_axis) {
  const int rank = data.shape.rank(), axis = resolve_axis(given_axis, rank);
  require(indices.shape.rank() == rank, "indices is ", indices.shape, " but data is ", data.shape);
  const Shape strides = Window(data).strides;
  cuda::Lookup lookup{indices.data, indices.type, 1, {{data.shape[axis], strides[axis]}}};
  for (int i = rank; i-- > 0;) {
    require(i == axis || indices.shape[i] <= data.shape[i], "indices is ", indices.shape,
            ", which reaches past data's ", data.shape);
    lookup.walk.wrap(indices.shape[i], {i == axis ? 0 : strides[i], lookup.walk.count});
  }
  return {indices.shape, rank, lookup};
}

// Of GatherND and ScatterND.
Selection select_slices(const Tensor& data, const Tensor& indices, int64_t batch_axes) {
  const int last = indices.shape.rank() - 1;
  require(batch_axes >= 0 && batch_axes <= last && indices.shape[last] <= data.shape.rank() - batch_axes &&
              std::equal(data.shape.begin(), data.shape.begin() + batch_axes, indices.shape.begin()),
          "indices of ", indices.shape, " do not suit data of ", data.shape, " with ", batch_axes,
          " batch dimensions");
  const int depth = limited(indices.shape[last], 0, cuda::Walk::kMaxRank, "the last dimension of indices");
  const int first = batch_axes, end = first + depth;
  Selection selection{
      Shape(indices.shape.begin(), indices.shape.end() - 1), last, {indices.data, indices.type, depth}};
  selection.shape.insert(selection.shape.end(), data.shape.begin() + end, data.shape.end());
  cuda::Lookup& lookup = selection.lookup;
  for (int axis = first; axis < end; ++axis)
    lookup.axes[axis - first] = {data.shape[axis], data.shape.product(axis + 1, end)};
  lookup.walk.wrap(indices.shape.product(first, last), {0, depth});
  lookup.walk.wrap(indices.shape.product(0, first),
                   {data.shape.product(first, end), lookup.walk.count * depth});
  return selection;
}

// Of Gather.
Selection select_along(const Tensor& data, const Tensor& indices, int64_t given_axis) {
  const int axis = resolve_axis(given_axis, data.shape.rank());
  Selection selection{
      data.shape, axis + indices.shape.rank(), {indices.data, indices.type, 1, {{data.shape[axis], 1}}}};
  selection.shape.insert(selection.shape.erase(selection.shape.begin() + axis), indices.shape.begin(),
                         indices.shape.end());
  selection.lookup.walk.wrap(indices.shape.elements(), {0, 1});
  selection.lookup.walk.wrap(data.shape.product(0, axis), {data.shape[axis], 0});
  return selection;
}

void gather(Context& context, const Tensor& data, const Selection& selection) {
  const Tensor output = checked_output(context, selection.shape);
  cuda::gather(entries(context, output, data, output.shape, selection.entry_axis), selection.lookup,
               context.stream());
}

// For the operators whose indices are their second input.
class Indexing : public Kernel {
 public:
  explicit Indexing(const Node& node)
      : select_(node.type == "Gather"       ? select_along
                : node.type.ends_with("ND") ? select_slices
                                            : select_elements),
        axis_(node.int_attribute(select_ == select_slices ? "batch_dims" : "axis").value_or(0)) {
    check_types(node, is_sized);
  }

 protected:
  Selection select(Context& context, const Tensor& data) const {
    return select_(data, context.input(1), axis_);
  }

 private:
  Selection (*select_)(const Tensor& data, const Tensor& indices, int64_t axis);
  int64_t axis_;
};

class Gather : public Indexing {
 public:
  using Indexing::Indexing;

  void run(Context& context) override {
    const Tensor data = context.input(0);
    gather(context, data, select(context, data));
  }
};

class Scatter : public Indexing {
 public:
  explicit Scatter(const Node& node) : Indexing(node) {
    const int reduction = choice(node, "reduction", {"none", "add", "mul", "max", "min"});
    if (reduction == 0) return;
    update_ = static_cast<cuda::Update>(reduction - 1);
    check_type(node.input(0), cuda::kNumbers);
  }

  static void check(const Node& node, Session& session) {
    const std::optional<cuda::Update> update = Scatter(node).update_;
    const bool rounds =
        update && *update <= cuda::Update::multiply && cuda::has(cuda::kReals, node.input(0).type);
    decline_unless(!rounds || !session.options().deterministic,
                   "ep.spillway.deterministic is set, and updates of one element would come in any order");
  }

  void run(Context& context) override {
    const Tensor data = context.input(0), updates = context.input(2);
    const Selection selection = select(context, data);
    data_of(updates, "updates", selection.shape);
    const Tensor output = context.output(0, data.shape);
    copy_whole(context, output, data);
    const cuda::Entries moved = entries(context, output, updates, updates.shape, selection.entry_axis);
    if (update_) return cuda::scatter(moved, selection.lookup, *update_, data.type, context.stream());
    cuda::scatter(moved, selection.lookup, context.stream());
  }

 private:
  std::optional<cuda::Update> update_;
};

// With the past and the present cache bound to one buffer, only the update moves.
class TensorScatter : public Kernel {
 public:
  explicit TensorScatter(const Node& node)
      : axis_(node.int_attribute("axis").value_or(-2)),
        circular_(choice<bool>(node, "mode", {{"linear", false}, {"circular", true}})) {
    check_types(node, is_sized);
  }

  void run(Context& context) override {
    const Tensor past = context.input(0), update = context.input(1);
    const int axis = resolve_axis(axis_, past.shape.rank());
    require(axis > 0, "axis cannot be that of the batch");
    Shape fitting = past.shape;
    if (update.shape.rank() == past.shape.rank())
      fitting[axis] = std::min(update.shape[axis], past.shape[axis]);
    require(update.shape == fitting, "an update of ", update.shape, " does not fit a cache of ", past.shape);
    const auto* starts =
        static_cast<const int64_t*>(data_of(context.input(2), "write_indices", {past.shape[0]}));
    const Tensor present = context.output(0, past.shape);
    copy_whole(context, present, past);
    cuda::scatter(entries(context, present, update, update.shape, axis + 1),
                  cuda::CacheWrite{starts, past.shape.product(1, axis), update.shape[axis], past.shape[axis],
                                   circular_},
                  context.stream());
  }

 private:
  int64_t axis_;
  bool circular_;
};

// Negative pads crop first.
class Pad : public Kernel {
 public:
  explicit Pad(const Node& node)
      : mode_(
            static_cast<cuda::Padding::Mode>(choice(node, "mode", {"constant", "edge", "reflect", "wrap"}))),
        pads_(node, "pads", 1) {
    check_types(node, is_sized);
    const float value = node.float_attribute("value").value_or(0);
    decline_unless(value == 0 || node.input(0).type == DType::f32, "the attribute value must be 0 for ",
                   node.input(0).type);
    if (value != 0) filler_ = pattern_of(&value, DType::f32);
  }

  void run(Context& context) override {
    Window source(context.input(0));
    const Shape& cropped = source.tensor.shape;
    const int rank = cropped.rank();
    const Shape pads = pads_.read(context);
    const std::vector<int> axes =
        resolve_axes(context.input(3) ? host_integers(context.input(3)) : first_axes(rank), rank);
    require(pads.size() == 2 * axes.size(), "pads must be ", 2 * axes.size(), " numbers, got ", pads.size());
    Shape shape = cropped, before(rank);
    int entry_axis = 0;  // nothing changes from here on
    for (size_t i = 0; i < axes.size(); ++i) {
      const int axis = axes[i];
      const int64_t size = shape[axis], front = pads[i], back = pads[axes.size() + i];
      shape[axis] = checked_sum(checked_sum(size, front), back);
      before[axis] = std::max<int64_t>(front, 0);
      const int64_t start = -std::clamp<int64_t>(front, -size, 0),
                    end = size + std::clamp<int64_t>(back, -size, 0);
      source.slice(axis, start, std::max<int64_t>(end - start, 0));
      if (front != 0 || back != 0) entry_axis = std::max(entry_axis, axis + 1);
    }
    const Tensor output = checked_output(context, shape), value = context.input(2);
    if (shape.elements() == 0) return;
    require(mode_ == cuda::Padding::constant || cropped.elements() > 0,
            "only the mode constant pads an empty tensor");
    require(!value || value.shape.elements() == 1, "constant_value must be one number, got the shape ",
            value.shape);

    cuda::Padding padding{
        mode_, limited(entry_axis, 0, cuda::Walk::kMaxRank, "the number of axes up to the last padded one")};
    for (int axis = 0; axis < entry_axis; ++axis) {
      const int64_t extent = cropped[axis],
                    period = mode_ == cuda::Padding::reflect ? 2 * (extent - 1) : extent;
      padding.axes[entry_axis - 1 - axis] = {shape[axis], before[axis], extent,
                                             source.strides[axis] / shape.product(entry_axis, rank),
                                             std::max<int64_t>(period, 1)};
    }
    const uint64_t filler = value ? pattern_of(value.data, value.type) : filler_;
    cuda::gather(entries(context, output, {source.data()}, shape, entry_axis, filler), padding,
                 context.stream());
  }

 private:
  cuda::Padding::Mode mode_;
  Integers pads_;
  uint64_t filler_ = 0;
};

class Trilu : public Kernel {
 public:
  explicit Trilu(const Node& node) : upper_(node.int_attribute("upper").value_or(1) != 0) {
    check_types(node, is_sized);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), k = context.input(1);
    const Shape& shape = input.shape;
    require(shape.rank() >= 2, "the input must hold matrices, got ", shape);
    const int64_t diagonal = k ? host_integer(k, "k") : 0;
    cuda::gather(entries(context, context.output(0, shape), input, shape, shape.rank()),
                 cuda::Band{shape.end()[-2], shape.back(), upper_ ? diagonal : INT64_MIN,
                            upper_ ? INT64_MAX : diagonal},
                 context.stream());
  }

 private:
  bool upper_;
};

class ReverseSequence : public Kernel {
 public:
  explicit ReverseSequence(const Node& node)
      : batch_axis_(limited(node.int_attribute("batch_axis").value_or(1), 0, 1, "batch_axis")) {
    check_types(node, is_sized);
    require(node.int_attribute("time_axis").value_or(0) == 1 - batch_axis_, "time_axis must be ",
            1 - batch_axis_);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const Shape& shape = input.shape;
    require(shape.rank() >= 2, "the input must have axes for batch and time, got ", shape);
    const auto* lengths =
        static_cast<const int64_t*>(data_of(context.input(1), "sequence_lens", {shape[batch_axis_]}));
    cuda::gather(entries(context, context.output(0, shape), input, shape, 2),
                 cuda::Reversal{lengths, shape[1], shape[1 - batch_axis_], batch_axis_ == 0},
                 context.stream());
  }

 private:
  int batch_axis_;
};

}  // namespace

void gather_along(Context& context, const Tensor& data, int axis, const Tensor& indices) {
  gather(context, data, select_along(data, indices, axis));
}

void add_indexing_operators(std::vector<Operator>& list) {
  list.push_back(standard<Gather>("Gather"));
  list.push_back(standard<Gather>("GatherElements", 11));
  list.push_back(standard<Gather>("GatherND", 11));
  for (const auto& [name, first_version] :
       {std::pair{"Scatter", 9}, {"ScatterElements", 11}, {"ScatterND", 11}}) {
    list.emplace_back(standard<Scatter>(name, first_version)).check = Scatter::check;
  }
  list.push_back(standard<TensorScatter>("TensorScatter", 24));
  list.push_back(standard<Pad>("Pad", 2, {1, 2, 3}));
  list.push_back(standard<Trilu>("Trilu", 14, {1}));
  list.push_back(standard<ReverseSequence>("ReverseSequence", 10));
}

}  // namespace spillway::ops
