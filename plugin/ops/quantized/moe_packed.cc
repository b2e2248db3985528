// The contract of com.microsoft::MoEPacked.
#include "ops/quantized/expert_kernel.h"
#include "ops/quantized/packed_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

enum Input { kInput, kScores, kGateWeights, kUpWeights, kDownWeights, kMixing };
const std::vector<bool> kOptionalInputs = {false, false, false, true, false, true};
constexpr const char* kWeightNames[] = {"gate_experts_weights", "up_experts_weights", "down_experts_weights"};
constexpr const char* kTypeKeys[] = {"gate_type", "up_type", "down_type"};

Activation read_activation(const Node& node) {
  const std::string name = node.string_attribute("activation_type").value_or("swiglu");
  if (name == "swiglu") {
    require(bool(node.input(kUpWeights)), "swiglu needs up_experts_weights");
    return {Activation::Kind::silu};
  }
  require(name == "relu2" || name == "relu_squared",
          "activation_type must be swiglu, relu2 or relu_squared, not '", name, "'");
  require(!node.input(kUpWeights), name, " takes no up_experts_weights");
  const int64_t up_type = node.int_attribute("up_type").value_or(-1);
  require(up_type == -1, name, " takes no up_type, but it is ", up_type);
  return {Activation::Kind::relu2};
}

Routing read_scaled_routing(const Node& node, int experts) {
  Routing routing = read_routing(node, experts, true);
  routing.epsilon = finite_attribute(node, "routing_epsilon", 0);
  routing.scale = finite_attribute(node, "routed_scaling_factor", 1);
  require(routing.epsilon >= 0, "routing_epsilon must not be negative, but it is ", routing.epsilon);
  if (!node.input(kMixing)) {
    require(routing.epsilon == 0, "a routing_epsilon of ", routing.epsilon, " needs router_weights");
    require(routing.scale == 1, "a routed_scaling_factor of ", routing.scale, " needs router_weights");
  }
  return routing;
}

ExpertContract read_contract(const Node& node) {
  require_inputs(node,
                 {"input", "router_probs", kWeightNames[kGate], kWeightNames[kUp], kWeightNames[kDown],
                  "router_weights"},
                 kOptionalInputs);
  ExpertContract contract{.scores_name = "router_probs", .mixing_input = kMixing};
  ExpertLayer& layer = contract.layer;
  const Shape& gate = expert_weights_shape(node.input(kGateWeights), kWeightNames[kGate], 3);
  const Shape& down = expert_weights_shape(node.input(kDownWeights), kWeightNames[kDown], 3);
  layer.experts = count_experts(gate[0]);
  layer.routing = read_scaled_routing(node, layer.experts);
  layer.activation = read_activation(node);
  for (Projection projection : {kGate, kUp, kDown}) {
    const int input = kGateWeights + int{projection};
    if (!node.input(input)) continue;
    const char* name = kWeightNames[projection];
    const bool inward = projection != kDown;
    Bank& bank = layer.banks[projection];
    const char* key = kTypeKeys[projection];
    require(node.int_attribute(key) != -1, "the attribute ", key, " is missing");  // the runtime's default
    bank.format = format_from_id(required_int(node, key), key);
    bank.rows = matrix_side(inward ? gate[1] : down[1], inward ? "the inner size" : "the hidden size");
    bank.columns = matrix_columns(inward ? down[1] : gate[1], bank.format,
                                  inward ? "the hidden size" : "the inner size");
    require_shape(expert_weights_shape(node.input(input), name, 3),
                  {layer.experts, bank.rows, row_bytes(bank.format, bank.columns)},
                  concat(name, " in ", bank.format));
    contract.sources[projection].parts[kCodes] = input;
  }
  check_expert_inputs(node, contract);
  return contract;
}

void check(const Node& node, Session&) {
  require_known_attributes(node, {"k", "activation_type", "gate_type", "up_type", "down_type",
                                  "normalize_routing_weights", "routing_epsilon", "routed_scaling_factor"});
  read_contract(node);
}

std::unique_ptr<Kernel> create(const Node& node, Session& session) {
  const ExpertContract contract = read_contract(node);
  if (contract.layer.routing.epsilon != 0 && !contract.layer.routing.normalize) {
    session.log()(Severity::warning,
                  concat(node.name, ": routing_epsilon has no effect with normalize_routing_weights=0"));
  }
  return create_expert_kernel(node, contract, session);
}

}  // namespace

Operator moe_packed() {
  return {.domain = "com.microsoft",
          .name = "MoEPacked",
          .on_cpu = true,
          .host_inputs = {kGateWeights, kUpWeights, kDownWeights},
          .schema = Schema{kOptionalInputs, infer_expert_output},
          .check = check,
          .create = create};
}

}  // namespace spillway::ops
