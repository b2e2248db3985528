// ai.spillway's Experts: any expert layer of a GGUF file, with its routing; and ExpertsWithShared, which
// also has a dense layer beside it.
#include "ops/contract/ragged.h"
#include "ops/quantized/expert_kernel.h"
#include "ops/quantized/packed_contract.h"
#include "ops/quantized/with_shared_expert.h"

namespace spillway::ops {
namespace {

// Weights are [experts, rows, row bytes]. Without `up`, the activation has no gate, unless the attribute
// swiglu_fusion says that `gate` holds both. With `mixing`, the logits only rank the experts.
enum Input {
  kInput,
  kLogits,
  kChoiceBias,
  kWeights,
  kBiases = kWeights + int{kProjections},
  kMixing = kBiases + int{kProjections},
  kShared
};
const std::vector<bool> kOptionalInputs = {false, false, true, false, true, false, true, true, true, true};
const std::string kNames[] = {"gate", "up", "down"};

Routing read_grouped_routing(const Node& node, int experts) {
  Routing routing = read_routing(node, experts, true);
  routing.scale = finite_attribute(node, "routed_scaling_factor", 1);
  routing.sigmoid = flag(node, "sigmoid");
  routing.groups = ranged_attribute(node, "groups", 1, 1, kMaxExpertGroups);
  routing.open_groups = ranged_attribute(node, "open_groups", routing.groups, 1, routing.groups);
  require(routing.sigmoid || (routing.groups == 1 && !node.input(kChoiceBias)),
          "groups and choice_bias need sigmoid routing");
  const int size = experts / routing.groups;
  require(experts % routing.groups == 0 && (routing.groups == 1 || size >= 2), experts,
          " experts do not form ", routing.groups, " groups of two or more");
  require(routing.top_k <= routing.open_groups * size, "k is ", routing.top_k, ", but the open groups have ",
          routing.open_groups * size, " experts");
  return routing;
}

Activation read_activation(const Node& node) {
  using enum Activation::Kind;
  const Activation activation{
      choice<Activation::Kind>(node, "activation", {{"silu", silu}, {"gelu", gelu}, {"relu2", relu2}}),
      finite_attribute(node, "activation_alpha", 1), finite_attribute(node, "activation_beta", 0),
      finite_attribute(node, "swiglu_limit", INFINITY)};
  require(activation.limit > 0, "swiglu_limit must be positive, not ", activation.limit);
  return activation;
}

void read_projection(const Node& node, Projection projection, int64_t rows, int64_t columns,
                     ExpertContract& contract) {
  const std::string &name = kNames[projection], key = name + "_type";
  const int input = kWeights + int{projection};
  Bank& bank = contract.layer.banks[projection];
  bank.format = format_from_id(required_int(node, key.c_str()), key.c_str());
  bank.rows = matrix_side(rows, "the number of rows of " + name);
  bank.columns = matrix_columns(columns, bank.format, "the number of columns of " + name);
  require_shape(expert_weights_shape(node.input(input), name.c_str(), 3),
                {contract.layer.experts, rows, bank.row_bytes()}, concat(name, " in ", bank.format));
  contract.sources[projection].parts[kCodes] = input;
  read_bias(node, kBiases + int{projection}, name, projection, contract);
  read_factors(node, name + "_scales", projection, contract);
}

ExpertContract read_contract(const Node& node) {
  const Shape& gate = expert_weights_shape(node.input(kWeights + int{kGate}), "gate", 3);
  const Shape& down = expert_weights_shape(node.input(kWeights + int{kDown}), "down", 3);
  const Fusion fusion = read_fusion(node);
  const bool has_up = bool(node.input(kWeights + int{kUp}));
  require(!has_up || fusion == Fusion::separate, "with swiglu_fusion there is no input up");
  require_type(node, DType::f32, {kLogits, kChoiceBias});
  require(!node.input(kMixing) || !flag(node, "sigmoid"), "mixing cannot go with sigmoid routing");

  ExpertContract contract{.scores_name = "logits",
                          .mixing_input = kMixing,
                          .choice_bias_input = kChoiceBias,
                          .has_one_output = !node.input(kShared)};
  ExpertLayer& layer = contract.layer;
  layer.experts = count_experts(gate[0]);
  layer.routing = read_grouped_routing(node, layer.experts);
  layer.activation = read_activation(node);
  const int64_t width = down[1], inner = inner_size(gate[1], fusion);
  read_projection(node, kGate, gate[1], width, contract);
  if (has_up) read_projection(node, kUp, inner, width, contract);
  read_projection(node, kDown, width, inner, contract);
  fuse_gate_and_up(fusion, contract);
  check_expert_inputs(node, contract);
  return contract;
}

}  // namespace

Operator experts() {
  return {
      .domain = "ai.spillway",
      .name = "Experts",
      .on_cpu = true,
      .host_inputs = {kWeights, kWeights + 1, kWeights + 2, kBiases, kBiases + 1, kBiases + 2},
      .schema = Schema{kOptionalInputs, infer_expert_output},
      .check = [](const Node& node, Session&) { read_contract(node); },
      .create = [](const Node& node,
                   Session& session) { return create_expert_kernel(node, read_contract(node), session); }};
}

Operator experts_with_shared() {
  Operator op = experts();
  op.name = "ExpertsWithShared";
  std::vector<bool>& optional = op.schema->optional_inputs;
  optional.insert(optional.end(), {false, false, true, true, true, true, true, false, true, true});
  op.schema->infer_further = {
      [](const Node& node) { return Value{.type = node.input(0).type, .shape = node.input(kShared).shape}; }};
  op.check = [](const Node& node, Session&) {
    read_shared_expert(node, kShared, read_contract(node).layer.activation);
  };
  op.create = [](const Node& node, Session& session) {
    const ExpertContract contract = read_contract(node);
    return with_shared_expert(create_expert_kernel(node, contract, session), node, kShared,
                              contract.layer.activation, session);
  };
  return op;
}

}  // namespace spillway::ops
