// ai.spillway's ResidualNorm, StreamMix, BlockConv and NormGate. problems/rows.h has their formulas.
#include "ops/norm/residual.h"

#include "cpu/rows.h"
#include "cuda/norm/rows.h"
#include "ops/contract/ragged.h"

namespace spillway::ops {
namespace {

constexpr int kWidest = 1 << 20;

int read_streams(const Node& node) { return ranged_attribute(node, "streams", 1, 1, 64); }

// The last dimension that an input declares; negative if it is not known.
int64_t declared_width(const Value& input) {
  return input.shape && !input.shape->empty() ? input.shape->back() : -1;
}

class StreamMix : public Kernel {
 public:
  enum Input { kInput, kGate };

  StreamMix(const Node& node, const Session& session)
      : device_(session.device()),
        type_(activation_type(node.input(kInput).type, session)),
        streams_(read_streams(node)) {
    require_type(node, type_, {kGate});
  }

  void run(Context& context) override {
    const Tensor input = context.input(kInput);
    const int rows = rows_in(input, "input");
    const int width = limited(input.shape[1] / streams_, 1, kWidest, "a stream's width");
    const Shape shape{rows, streams_ * width};
    const problems::StreamMix p{data_of(input, "input", shape),
                                input_data(context, kGate, "gate", shape),
                                context.output(0, {rows, width}).data,
                                type_,
                                rows,
                                streams_,
                                width};
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer(const Node& node) {
    const int64_t all = declared_width(node.input(kInput));
    return rows_of(node, node.input(kInput).type, all < 0 ? all : all / read_streams(node));
  }

 private:
  Device device_;
  DType type_;
  int streams_;
};

// The deltas' columns have a group for each tap.
class BlockConv : public Kernel {
 public:
  enum Input { kInput, kDeltas, kTaps };

  BlockConv(const Node& node, const Session& session)
      : device_(session.device()), deltas_(node, "delta_columns") {
    fixed_.type = activation_type(node.input(kInput).type, session);
    require_type(node, fixed_.type, {kDeltas});
    require_type(node, DType::f32, {kTaps});
    fixed_.block = ranged_attribute(node, "block", 0, 1, kWidest);
    fixed_.group_size = ranged_attribute(node, "group_size", 0, 1, kWidest / deltas_.size);
    fixed_.width = deltas_.size * fixed_.group_size;
    fixed_.tap_count = limited(deltas_.groups, 1, 64, "the number of taps");
  }

  void run(Context& context) override {
    problems::BlockConv p = fixed_;
    p.rows = rows_in(context.input(kInput), "input");
    p.input = input_data(context, kInput, "input", {p.rows, p.width});
    p.deltas = deltas_.in(context.input(kDeltas), p.rows, "deltas");
    p.taps = input_data<float>(context, kTaps, "taps", {p.tap_count, p.width});
    p.output = context.output(0, {p.rows, p.width}).data;
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer(const Node& node) {
    return rows_of(node, node.input(kInput).type, declared_width(node.input(kInput)));
  }

 private:
  Device device_;
  Columns deltas_;
  problems::BlockConv fixed_{};
};

class NormGate : public Kernel {
 public:
  enum Input { kInput, kWeight, kGate };

  NormGate(const Node& node, const Session& session)
      : device_(session.device()), input_(node, "input_columns") {
    fixed_.type = activation_type(node.input(kInput).type, session);
    require_type(node, DType::f32, {kWeight});
    require_type(node, fixed_.type, {kGate});
    require(node.input(kWeight) || node.input(kGate), "there must be a weight or a gate");
    if (node.input(kGate)) {
      gate_.emplace(node, "gate_columns");
      require(gate_->groups == input_.groups && gate_->size == input_.size,
              "the gate's groups must be like the input's");
    }
    fixed_.groups = input_.groups;
    fixed_.size = input_.size;
    fixed_.epsilon = node.float_attribute("epsilon").value_or(1e-5f);
    fixed_.activation = problems::NormGate::Gate(choice(node, "activation", {"silu", "sigmoid", "gelu"}));
    fixed_.gate_first = flag(node, "gate_first");
    require(!fixed_.gate_first || (node.input(kWeight) && gate_), "gate_first needs a weight and a gate");
    fixed_.limit = node.float_attribute("limit").value_or(INFINITY);
    require(fixed_.limit > 0 && (fixed_.limit == INFINITY || !node.input(kWeight)),
            "limit must be positive, and cannot go with a weight");
  }

  void run(Context& context) override {
    problems::NormGate p = fixed_;
    p.rows = rows_in(context.input(kInput), "input");
    p.input = input_.in(context.input(kInput), p.rows, "input");
    if (gate_) p.gate = gate_->in(context.input(kGate), p.rows, "gate");
    const bool by_group = context.input(kWeight).shape.rank() == 2;
    p.weight =
        input_data<float>(context, kWeight, "weight", by_group ? Shape{p.groups, p.size} : Shape{p.size});
    p.weight_step = by_group ? p.size : 0;
    p.output = context.output(0, {p.rows, input_.width()}).data;
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer(const Node& node) {
    return rows_of(node, node.input(kInput).type, Columns(node, "input_columns").width());
  }

 private:
  Device device_;
  Columns input_;
  std::optional<Columns> gate_;
  problems::NormGate fixed_{};
};

}  // namespace

ResidualNorm::ResidualNorm(const Node& node, const Session& session) : device_(session.device()) {
  fixed_.type = activation_type(type_attribute(node, "to"), session);
  require_type(node, DType::f32, {kResidual, kWeight, kSecondGate, kBranchWeight, kShares});
  fixed_.streams = read_streams(node);
  const Value& branch = node.input(kBranch);
  require(branch || !node.input(kBranchWeight), "branch_weight needs a branch");
  fixed_.branch_type = branch ? activation_type(branch.type, session) : fixed_.type;
  require_type(node, fixed_.branch_type, {kSecond});
  fixed_.residual_scale = node.float_attribute("residual_scale").value_or(1);
  fixed_.branch_scale = node.float_attribute("branch_scale").value_or(1);
  fixed_.epsilon = node.float_attribute("epsilon").value_or(1e-5f);
}

problems::ResidualNorm ResidualNorm::bind(Context& context) const {
  problems::ResidualNorm p = fixed_;
  const Tensor residual = context.input(kResidual);
  p.rows = rows_in(residual, "residual");
  const int all = limited(context.input(kWeight).shape.elements(), 1, kWidest, "the width");
  require(all % (8 * p.streams) == 0, "a stream's width must be a multiple of 8, got ", all, " for ",
          p.streams);
  p.width = all / p.streams;
  p.weight = input_data<float>(context, kWeight, "weight", {all});

  const Tensor branch = context.input(kBranch);
  p.residual_by_stream = residual.shape[1] == all;
  p.branch_by_stream = branch.shape == Shape{p.rows, all};
  const Shape branch_shape{p.rows, p.branch_by_stream ? all : p.width};
  p.residual =
      input_data<float>(context, kResidual, "residual", {p.rows, p.residual_by_stream ? all : p.width});
  p.branch = data_of(branch, "branch", branch_shape);
  p.second = input_data(context, kSecond, "second", branch_shape);
  p.second_gate = input_data<float>(context, kSecondGate, "second_gate", {p.rows, 1});
  p.branch_weight = input_data<float>(context, kBranchWeight, "branch_weight", {p.width});
  p.shares = input_data<float>(context, kShares, "shares", {p.rows, p.streams});
  p.normalized = context.output(0, {p.rows, all}).data;
  p.sum = context.output(1, {p.rows, all}).as<float>();
  return p;
}

void ResidualNorm::compute(const problems::ResidualNorm& p, Context& context) const {
  if (device_ == Device::cpu) return cpu::run(p, context.parallel());
  if constexpr (kWithCuda) cuda::run(p, context.stream());
}

Value ResidualNorm::infer_sum(const Node& node) {
  return rows_of(node, DType::f32, declared_width(node.input(kWeight)));
}

Value ResidualNorm::infer_norm(const Node& node) {
  return {.type = type_attribute(node, "to"), .shape = infer_sum(node).shape};
}

void add_residual_operators(std::vector<Operator>& list) {
  list.push_back(ragged_operator<ResidualNorm>("ResidualNorm", ResidualNorm::optional_inputs(),
                                               ResidualNorm::infer_norm, {ResidualNorm::infer_sum}));
  list.push_back(ragged_operator<StreamMix>("StreamMix", {false, false}, StreamMix::infer));
  list.push_back(ragged_operator<BlockConv>("BlockConv", {false, false, false}, BlockConv::infer));
  list.push_back(ragged_operator<NormGate>("NormGate", {false, true, true}, NormGate::infer));
}

}  // namespace spillway::ops
