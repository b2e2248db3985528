#include "ops/reduce.h"

#include <algorithm>

#include "cuda/reduce.h"
#include "ops/decoder.h"

namespace spillway::ops {
namespace {

class ReduceSum : public Kernel {
 public:
  explicit ReduceSum(const Node& node)
      : keep_(node.int_attribute("keepdims").value_or(1) != 0),
        all_by_default_(node.int_attribute("noop_with_empty_axes").value_or(0) == 0) {
    check_types(node, [](DType type) { return is_float(type) || type == DType::i32 || type == DType::i64; });
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    std::vector<int> axes = resolve_axes(host_integers(context.input(1)), input.shape.rank());
    const bool all = axes.empty() && all_by_default_;
    Shape shape;
    for (int axis = 0; axis < input.shape.rank(); ++axis) {
      if (all) axes.push_back(axis);
      const bool summed = std::ranges::count(axes, axis) > 0;
      if (!summed || keep_) shape.push_back(summed ? 1 : input.shape[axis]);
    }
    sum_axes(context, input, axes, context.output(0, shape).data);
  }

 private:
  bool keep_, all_by_default_;
};

}  // namespace

void sum_axes(Context& context, const Tensor& input, const std::vector<int>& axes, void* output) {
  cuda::Reduction problem{input.data, output, input.type};
  for (int axis = input.shape.rank(); axis-- > 0;) {
    cuda::Walk& walk = std::ranges::count(axes, axis) ? problem.summed : problem.kept;
    walk.wrap(input.shape[axis], {input.shape.product(axis + 1, input.shape.rank()), 0});
  }
  const int64_t bytes = cuda::workspace_bytes(problem);
  cuda::reduce(problem, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
}

void add_reducing_operators(std::vector<Operator>& list) {
  list.push_back(
      with_kernel<ReduceSum>({.domain = "", .name = "ReduceSum", .first_version = 13, .host_inputs = {1}}));
}

}  // namespace spillway::ops
