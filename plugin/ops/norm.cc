// The RMS norms.
#include "cuda/norm.h"

#include <algorithm>

#include "ops/decoder.h"

namespace spillway::ops {
namespace {

void decline_statistics(const Node& node) {
  decline_unless(!node.output(1) && !node.output(2), "the outputs for training are not computed");
}

// Whether `part` is the axes of `whole` from `axis` on, leading ones aside. Unknown dimensions match.
bool is_tail(const Shape& part, const Shape& whole, int axis) {
  for (int back = 1; back <= std::max(part.rank(), whole.rank() - axis); ++back) {
    const int64_t has = back <= part.rank() ? part.end()[-back] : 1;
    const int64_t wants = back <= whole.rank() - axis ? whole.end()[-back] : 1;
    if (has != wants && has >= 0 && wants >= 0) return false;
  }
  return true;
}

cuda::RmsNorm bind_rows(Context& context, const Tensor& input, const Tensor& scale, int axis, float epsilon) {
  require(is_tail(scale.shape, input.shape, axis), "the scale is ", scale.shape, " but must span ",
          input.shape, " from axis ", axis);
  return {.input = input.data,
          .scale = scale.data,
          .output = context.output(0, input.shape).data,
          .type = input.type,
          .rows = narrow<int>(input.shape.product(0, axis), "the number of rows"),
          .skip_rows = 1,
          .width = narrow<int>(scale.shape.elements(), "the width of a row"),
          .epsilon = epsilon};
}

class Norm : public Kernel {
 public:
  explicit Norm(const Node& node)
      : axis_(node.int_attribute("axis").value_or(-1)),
        epsilon_(node.float_attribute("epsilon").value_or(1e-5f)) {
    check_types(node, is_float, {1});
    decline_statistics(node);
    const int64_t stash = node.int_attribute("stash_type").value_or(1);
    decline_unless(stash == 1, "stash_type must be 1 (float32), got ", stash);
    if (const auto &input = node.input(0).shape, &scale = node.input(1).shape; input && scale) {
      decline_unless(is_tail(*scale, *input, resolve_axis(axis_, input->rank())), "a scale of ", *scale,
                     " is not broadcast over ", *input);
    }
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const int axis = resolve_axis(axis_, input.shape.rank());
    cuda::normalize(bind_rows(context, input, context.input(1), axis, epsilon_), context.stream());
  }

 private:
  int64_t axis_;
  float epsilon_;
};

class SkipNorm : public Kernel {
 public:
  explicit SkipNorm(const Node& node) : epsilon_(node.float_attribute("epsilon").value_or(1e-12f)) {
    check_types(node, is_float, {1, 2, 3});
    decline_statistics(node);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), skip = context.input(1), bias = context.input(3);
    const int last = resolve_axis(-1, input.shape.rank());
    require(is_tail(skip.shape, input.shape, 0) || (last == 2 && is_tail(skip.shape, input.shape, 1)),
            "skip is ", skip.shape, " but the input is ", input.shape);
    require(!bias || is_tail(bias.shape, input.shape, last), "bias is ", bias.shape, " but the input is ",
            input.shape);
    cuda::RmsNorm problem = bind_rows(context, input, context.input(2), last, epsilon_);
    problem.skip = skip.data;
    problem.skip_rows = narrow<int>(skip.shape.product(0, skip.shape.rank() - 1), "the number of rows");
    problem.bias = bias.data;
    problem.sum = context.output(3, input.shape).data;
    cuda::normalize(problem, context.stream());
  }

 private:
  float epsilon_;
};

}  // namespace

void add_norm_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<Norm>({"", "SimplifiedLayerNormalization"}));
  list.push_back(with_kernel<Norm>({"", "RMSNormalization", 23}));
  list.push_back(with_kernel<SkipNorm>({"com.microsoft", "SkipSimplifiedLayerNormalization"}));
}

}  // namespace spillway::ops
