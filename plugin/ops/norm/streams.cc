// ai.spillway's StreamUpdate and StreamCollapse. problems/streams.h has their formulas.
#include "cpu/streams.h"
#include "cuda/norm/streams.h"
#include "ops/contract/ragged.h"

namespace spillway::ops {
namespace {

int read_streams(const Node& node) {
  return ranged_attribute(node, "streams", 0, 1, problems::kMaxMixedStreams);
}

int read_width(const Node& node) {
  const int width = ranged_attribute(node, "width", 0, 1, 1 << 20);
  require(width % 8 == 0, "width must be a multiple of 8, got ", width);
  return width;
}

// The outputs of both begin with the norm, of the type `to`, and the sum in float32.
template <class Problem>
Problem read_sizes(const Node& node, const Session& session) {
  Problem p{};
  p.type = activation_type(type_attribute(node, "to"), session);
  p.streams = read_streams(node);
  p.width = read_width(node);
  p.epsilon = node.float_attribute("epsilon").value_or(1e-5f);
  return p;
}

class StreamUpdate : public Kernel {
 public:
  enum Input { kResidual, kWeights, kBranch, kSecond };

  StreamUpdate(const Node& node, const Session& session)
      : device_(session.device()), fixed_(read_sizes<problems::StreamUpdate>(node, session)) {
    const Value& branch = node.input(kBranch);
    require(bool(branch) == bool(node.input(kWeights)) && (branch || !node.input(kSecond)),
            "weights and a branch come together");
    fixed_.branch_type = branch ? activation_type(branch.type, session) : fixed_.type;
    require_type(node, DType::f32, {kResidual, kWeights});
    require_type(node, fixed_.branch_type, {kSecond});
  }

  void run(Context& context) override {
    problems::StreamUpdate p = fixed_;
    const Tensor residual = context.input(kResidual);
    const int all = p.streams * p.width;
    p.rows = rows_in(residual, "residual");
    p.residual_by_stream = residual.shape[1] == all;
    p.residual =
        input_data<float>(context, kResidual, "residual", {p.rows, p.residual_by_stream ? all : p.width});
    p.weights =
        input_data<float>(context, kWeights, "weights", {p.rows, problems::count_stream_weights(p.streams)});
    p.branch = input_data(context, kBranch, "branch", {p.rows, p.width});
    p.second = input_data(context, kSecond, "second", {p.rows, p.width});
    p.normalized = context.output(0, {p.rows, all}).data;
    p.sum = context.output(1, {p.rows, all}).as<float>();
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer_sum(const Node& node) {
    return rows_of(node, DType::f32, read_streams(node) * read_width(node));
  }

  static Value infer_norm(const Node& node) {
    return {.type = type_attribute(node, "to"), .shape = infer_sum(node).shape};
  }

 private:
  Device device_;
  problems::StreamUpdate fixed_;  // what the attributes settle
};

// The third output has the weights for StreamUpdate, if there are logits for them.
class StreamCollapse : public Kernel {
 public:
  enum Input { kInput, kNorm, kLogits, kScales, kBias };

  StreamCollapse(const Node& node, const Session& session)
      : device_(session.device()), fixed_(read_sizes<problems::StreamCollapse>(node, session)) {
    require_type(node, DType::f32, {kInput, kNorm, kLogits, kScales, kBias});
    for (const int input : {kScales, kBias})
      require(bool(node.input(input)) == bool(node.input(kLogits)), "logits, scales and bias come together");
    fixed_.iterations = ranged_attribute(node, "iterations", 1, 1, 1000);
    fixed_.floor = node.float_attribute("floor").value_or(0);
  }

  void run(Context& context) override {
    problems::StreamCollapse p = fixed_;
    const int weights = problems::count_stream_weights(p.streams);
    p.rows = rows_in(context.input(kInput), "input");
    p.input = input_data<float>(context, kInput, "input", {p.rows, p.streams * p.width});
    p.norm = input_data<float>(context, kNorm, "norm", {p.width});
    p.logit_count = p.streams + (context.input(kScales).shape == Shape{3} ? weights : 0);
    p.logits = input_data<float>(context, kLogits, "logits", {p.rows, p.logit_count});
    p.scales = input_data<float>(context, kScales, "scales", {p.has_weights() ? 3 : 1});
    p.bias = input_data<float>(context, kBias, "bias", {p.logit_count});
    p.normalized = context.output(0, {p.rows, p.width}).data;
    p.sum = context.output(1, {p.rows, p.width}).as<float>();
    p.weights = context.output(2, {p.rows, weights}).as<float>();
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer_norm(const Node& node) {
    return rows_of(node, type_attribute(node, "to"), read_width(node));
  }
  static Value infer_sum(const Node& node) { return rows_of(node, DType::f32, read_width(node)); }
  static Value infer_weights(const Node& node) {
    return rows_of(node, DType::f32, problems::count_stream_weights(read_streams(node)));
  }

 private:
  Device device_;
  problems::StreamCollapse fixed_;  // what the attributes settle
};

}  // namespace

void add_stream_operators(std::vector<Operator>& list) {
  list.push_back(ragged_operator<StreamUpdate>("StreamUpdate", {false, true, true, true},
                                               StreamUpdate::infer_norm, {StreamUpdate::infer_sum}));
  list.push_back(ragged_operator<StreamCollapse>("StreamCollapse", {false, false, true, true, true},
                                                 StreamCollapse::infer_norm,
                                                 {StreamCollapse::infer_sum, StreamCollapse::infer_weights}));
}

}  // namespace spillway::ops
