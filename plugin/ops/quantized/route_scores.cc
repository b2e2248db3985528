// ai.spillway's RouteScores. problems/rows.h has its formula.
#include "cpu/rows.h"
#include "cuda/norm/rows.h"
#include "ops/contract/ragged.h"

namespace spillway::ops {
namespace {

// The outputs are the `logits` and the `mixing` of Experts.
class RouteScores : public Kernel {
 public:
  enum Input { kLogits, kBias, kTable, kTokens };

  RouteScores(const Node& node, const Session& session) : device_(session.device()) {
    require_type(node, DType::f32, {kLogits, kBias});
    require_type(node, DType::i32, {kTable, kTokens});
    require(
        bool(node.input(kTable)) == bool(node.input(kTokens)) && !node.input(kTable) != !node.input(kBias),
        "there must be either a bias, or a table and tokens");
  }

  void run(Context& context) override {
    const Tensor logits = context.input(kLogits);
    problems::RouteScores p{.logits = logits.as<float>(), .rows = rows_in(logits, "logits")};
    p.experts = limited(logits.shape[1], 1, 1 << 16, "the number of experts");
    p.bias = input_data<float>(context, kBias, "bias", {p.experts});
    if (const Tensor table = context.input(kTable)) {
      p.vocabulary = limited(rows_in(table, "table"), 1, INT32_MAX, "the table's length");
      p.top_k = limited(table.shape[1], 1, p.experts, "the table's width");
      p.table = table.as<int32_t>();
      p.tokens = input_data<int32_t>(context, kTokens, "tokens", {p.rows});
    }
    p.scores = context.output(0, logits.shape).as<float>();
    p.mixing = context.output(1, logits.shape).as<float>();
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer(const Node& node) { return {.type = DType::f32, .shape = node.input(kLogits).shape}; }

 private:
  Device device_;
};

}  // namespace

Operator route_scores() {
  return ragged_operator<RouteScores>("RouteScores", {false, true, true, true}, RouteScores::infer,
                                      {RouteScores::infer});
}

}  // namespace spillway::ops
