// com.microsoft::MoEGroupRouter: sigmoid routing limited to the best groups, or the full scores for it.
#include "cuda/experts/group_router.h"

#include "cuda/product/packed.h"
#include "ops/contract/toolkit.h"
#include "ops/quantized/expert_contract.h"
#include "ops/quantized/packed_contract.h"

namespace spillway::ops {
namespace {

enum Input { kLogits, kBias, kProjection };
enum Output { kLogScores, kSelectionScores, kWeights };

class GroupRouter final : public Kernel {
 public:
  explicit GroupRouter(const Node& node) : full_(bool(node.output(kSelectionScores))) {
    const auto count = [&](const char* key, int default_value, int most) {
      return limited(node.int_attribute(key).value_or(default_value), 1, most, key);
    };
    rule_.top_k = limited(required_int(node, "top_k"), 1, kMaxExperts, "top_k");
    rule_.groups = count("n_group", 1, kMaxExperts);
    rule_.top_groups = count("topk_group", 1, rule_.groups);
    rule_.summed = count("group_topk", 2, INT32_MAX);
    rule_.sentinel = node.float_attribute("router_sentinel").value_or(-1e30f);
    require(full_ == bool(node.output(kWeights)) && full_ != bool(node.output(kLogScores)),
            "the outputs must be router_probs alone, or selection_scores and router_weights");
    require(!full_ || rule_.groups == 1, "full scores need an n_group of 1, not ", rule_.groups);
    require(full_ || !node.input(kProjection), "projection_weight needs the outputs of full scores");
    check_types(node, is_float, {kProjection});
    if (const Value& bias = node.input(kBias); bias.constant && bias.shape) count_experts_of(*bias.shape);
  }

  void run(Context& context) override {
    const Tensor input = context.input(kLogits), bias = context.input(kBias),
                 projection = context.input(kProjection);
    cuda::GroupRouting problem = rule_;
    problem.experts = count_experts_of(bias.shape);
    int width = problem.experts;
    if (projection) {
      require_shape(projection.shape, {problem.experts, -1}, "projection_weight");
      width = matrix_columns(projection.shape[1], float_format(input.type), "the width");
    }
    problem.rows = count_rows(input.shape, width, "logits");
    problem.logits = input.data, problem.type = input.type, problem.bias = bias.as<float>();
    const Shape shape{problem.rows, problem.experts};
    problem.log_scores = context.output(kLogScores, shape).data;
    problem.selection_scores = context.output(kSelectionScores, shape).as<float>();
    problem.weights = context.output(kWeights, shape).as<float>();
    if (problem.rows == 0) return;
    if (projection) {
      const Bank weights{{float_format(input.type), problem.experts, width},
                         {{aligned_on_gpu(projection, context)}}};
      cuda::matmul({.weights = weights,
                    .input = aligned_on_gpu(input, context),
                    .output = problem.weights,
                    .type = input.type,
                    .rows = problem.rows,
                    .raw_sums = true},
                   context.stream());
      problem.logits = problem.weights, problem.type = DType::f32;
    }
    cuda::route_groups(problem, context.stream());
  }

 private:
  int count_experts_of(const Shape& bias) const {
    require_shape(bias, {-1}, "expert_bias");
    const int experts = count_experts(bias[0]);
    require(experts % rule_.groups == 0, "n_group is ", rule_.groups, ", which does not divide ", experts,
            " experts");
    const int eligible = experts / rule_.groups * rule_.top_groups;
    require(rule_.top_k <= eligible, "top_k is ", rule_.top_k, ", but the chosen groups have ", eligible,
            " experts");
    return experts;
  }

  bool full_;
  cuda::GroupRouting rule_{};  // with the attributes alone
};

}  // namespace

Operator group_router() {
  return with_kernel<GroupRouter>({.domain = "com.microsoft", .name = "MoEGroupRouter"});
}

}  // namespace spillway::ops
