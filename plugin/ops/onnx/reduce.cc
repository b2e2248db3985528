// Reductions, the places of extremes, and running sums.
#include "ops/onnx/reduce.h"

#include <algorithm>

#include "cuda/onnx/reduce.h"
#include "cuda/onnx/standard/scan.h"
#include "ops/onnx/standard/contract.h"

namespace spillway::ops {
namespace {

using cuda::Reducer;

struct Line {
  const char* name;
  cuda::TypeSet types;
  Reducer reducer;
};

constexpr Line kTable[] = {
    {"ReduceSum", cuda::kNumbers, {Reducer::same, Reducer::add}},
    {"ReduceMean", cuda::kNumbers, {Reducer::same, Reducer::add, Reducer::mean}},
    {"ReduceSumSquare", cuda::kNumbers, {Reducer::square, Reducer::add}},
    {"ReduceL1", cuda::kNumbers, {Reducer::magnitude, Reducer::add}},
    {"ReduceL2", cuda::kNumbers, {Reducer::square, Reducer::add, Reducer::root}},
    {"ReduceLogSum", cuda::kReals, {Reducer::same, Reducer::add, Reducer::logarithm}},
    {"ReduceLogSumExp", cuda::kReals, {Reducer::same, Reducer::log_sum_exp}},
    {"ReduceProd", cuda::kNumbers, {Reducer::same, Reducer::multiply}},
    {"ReduceMax", cuda::kAnyType, {Reducer::same, Reducer::maximum}},
    {"ReduceMin", cuda::kAnyType, {Reducer::negated, Reducer::maximum, Reducer::negate}},
    {"ArgMax", cuda::kNumbers, {Reducer::same, Reducer::first_largest}},
    {"ArgMin", cuda::kNumbers, {Reducer::negated, Reducer::first_largest}},
};

void reduce_axes(Context& context, Reducer reducer, const Tensor& input, const std::vector<int>& axes,
                 void* output) {
  cuda::Reduction problem{input.data, output, input.type, reducer};
  for (int axis = input.shape.rank(); axis-- > 0;) {
    cuda::Walk& walk = std::ranges::count(axes, axis) ? problem.reduced : problem.kept;
    walk.wrap(input.shape[axis], {input.shape.product(axis + 1, input.shape.rank()), 0});
  }
  require(reducer.combine < Reducer::first_largest || problem.reduced.count > 0 || problem.kept.count == 0,
          "the axis of ", input.shape, " is empty");
  cuda::reduce(problem, scratch_of(context), context.stream());
}

class Reduce : public Kernel {
 public:
  explicit Reduce(const Node& node)
      : axes_(node, "axes", 1),
        keep_(node.int_attribute("keepdims").value_or(1) != 0),
        all_by_default_(node.int_attribute("noop_with_empty_axes").value_or(0) == 0) {
    const Line& line = *std::ranges::find(kTable, node.type, &Line::name);
    check_type(node.input(0), line.types);
    reducer_ = line.reducer;
    if (reducer_.combine == Reducer::first_largest) axis_ = node.int_attribute("axis").value_or(0);
    if (node.int_attribute("select_last_index").value_or(0)) reducer_.combine = Reducer::last_largest;
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const int rank = input.shape.rank();
    const Shape given = axis_ ? Shape{*axis_} : axes_.read(context);
    const std::vector<int> axes =
        resolve_axes(given.empty() && all_by_default_ ? first_axes(rank) : given, rank);
    Shape shape;
    for (int axis = 0; axis < rank; ++axis) {
      const bool reduced = std::ranges::count(axes, axis) > 0;
      if (!reduced || keep_) shape.push_back(reduced ? 1 : input.shape[axis]);
    }
    reduce_axes(context, reducer_, input, axes, checked_output(context, shape).data);
  }

 private:
  Reducer reducer_;
  Integers axes_;
  std::optional<int64_t> axis_;
  bool keep_, all_by_default_;
};

class CumSum : public Kernel {
 public:
  explicit CumSum(const Node& node)
      : exclusive_(node.int_attribute("exclusive").value_or(0) != 0),
        reverse_(node.int_attribute("reverse").value_or(0) != 0) {
    check_type(node.input(0), cuda::kNumbers);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const Shape& shape = input.shape;
    const int axis = resolve_axis(host_integer(context.input(1), "axis"), shape.rank());
    cuda::scan({input.data, context.output(0, shape).data, input.type, input.type, shape.product(0, axis),
                shape[axis], shape.product(axis + 1, shape.rank()), exclusive_, reverse_},
               scratch_of(context), context.stream());
  }

 private:
  bool exclusive_, reverse_;
};

}  // namespace

void sum_axes(Context& context, const Tensor& input, const std::vector<int>& axes, void* output) {
  reduce_axes(context, {Reducer::same, Reducer::add}, input, axes, output);
}

void add_reducing_operators(std::vector<Operator>& list) {
  for (const Line& line : kTable) list.push_back(standard<Reduce>(line.name, 1, {1}));
  list.push_back(standard<CumSum>("CumSum", 11, {1}));
}

}  // namespace spillway::ops
