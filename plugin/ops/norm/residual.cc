// ai.spillway's ResidualNorm and NormGate. problems/rows.h has their formulas.
#include "cpu/rows.h"
#include "cuda/norm/rows.h"
#include "ops/contract/ragged.h"

namespace spillway::ops {
namespace {

// The outputs are the norm, of the type `to`, and the sum in float32.
class ResidualNorm : public Kernel {
 public:
  enum Input { kResidual, kWeight, kBranch, kSecond, kSecondGate, kBranchWeight };

  ResidualNorm(const Node& node, const Session& session) : device_(session.device()) {
    fixed_.type = activation_type(type_attribute(node, "to"), session);
    require_type(node, DType::f32, {kResidual, kWeight, kSecondGate, kBranchWeight});
    const Value& branch = node.input(kBranch);
    require(branch || !node.input(kBranchWeight), "branch_weight needs a branch");
    fixed_.branch_type = branch ? activation_type(branch.type, session) : fixed_.type;
    require_type(node, fixed_.branch_type, {kSecond});
    fixed_.residual_scale = node.float_attribute("residual_scale").value_or(1);
    fixed_.branch_scale = node.float_attribute("branch_scale").value_or(1);
    fixed_.epsilon = node.float_attribute("epsilon").value_or(1e-5f);
  }

  void run(Context& context) override {
    problems::ResidualNorm p = fixed_;
    const Tensor residual = context.input(kResidual);
    p.rows = rows_in(residual, "residual");
    p.width = limited(residual.shape[1], 1, 1 << 20, "the width");
    require(p.width % 8 == 0, "the width must be a multiple of 8, got ", p.width);
    p.residual = residual.as<float>();
    p.weight = input_data<float>(context, kWeight, "weight", {p.width});
    p.branch = input_data(context, kBranch, "branch", residual.shape);
    p.second = input_data(context, kSecond, "second", residual.shape);
    p.second_gate = input_data<float>(context, kSecondGate, "second_gate", {p.rows, 1});
    p.branch_weight = input_data<float>(context, kBranchWeight, "branch_weight", {p.width});
    p.normalized = context.output(0, residual.shape).data;
    p.sum = context.output(1, residual.shape).as<float>();
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer_sum(const Node& node) {
    const std::optional<Shape>& shape = node.input(kResidual).shape;
    return rows_of(node, DType::f32, shape && !shape->empty() ? shape->back() : -1);
  }

  static Value infer_norm(const Node& node) {
    return {.type = type_attribute(node, "to"), .shape = infer_sum(node).shape};
  }

 private:
  Device device_;
  problems::ResidualNorm fixed_{};  // what the attributes settle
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

void add_residual_operators(std::vector<Operator>& list) {
  list.push_back(ragged_operator<ResidualNorm>("ResidualNorm", {false, false, true, true, true, true},
                                               ResidualNorm::infer_norm, {ResidualNorm::infer_sum}));
  list.push_back(ragged_operator<NormGate>("NormGate", {false, true, true}, NormGate::infer));
}

}  // namespace spillway::ops
