// The contract of pkg.nxrt::BlockQuantizedMoE.
#include "ops/quantized/expert_kernel.h"
#include "ops/quantized/packed_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

enum Input { kInput, kScores, kFc1, kFc1Bias, kFc2, kFc2Bias, kFc3, kFc3Bias, kMixing };
const std::vector<bool> kOptionalInputs = {false, false, false, true, false, true, true, true, true};

Format read_format(const Node& node, const std::string& key) {
  const std::optional<std::string> name = node.string_attribute(key.c_str());
  require(name.has_value(), "the attribute ", key, " is missing");
  require(name != "block_fp8" && name != "fp4_planar", key, " is '", *name,
          "', which keeps its scales in a second tensor that this node cannot carry");
  return format_from_name(*name, key);
}

// Checks the weights at `input`, [experts, rows, blocks, block bytes], and the bias that follows them.
void read_projection(const Node& node, const std::string& fc, Input input, int64_t rows, int64_t columns,
                     Projection projection, ExpertContract& contract) {
  const std::string name = fc + "_experts_weights";
  const int experts = contract.layer.experts;
  Bank& bank = contract.layer.banks[projection];
  bank.format = read_format(node, fc + "_format");
  bank.rows = matrix_side(rows, "the number of rows of " + name);
  bank.columns = matrix_columns(columns, bank.format, input == kFc2 ? "the inner size" : "the hidden size");
  require_shape(expert_weights_shape(node.input(input), name.c_str(), 4),
                {experts, rows, columns / block_elements(bank.format), block_bytes(bank.format)},
                concat(name, " in ", bank.format));
  contract.sources[projection].parts[kCodes] = input;
  read_bias(node, input + 1, fc, projection, contract);
  read_factors(node, fc + "_expert_scales", projection, contract);
}

Activation read_constants(const Node& node) {
  const Activation activation{Activation::Kind::silu, finite_attribute(node, "activation_alpha", 1),
                              finite_attribute(node, "activation_beta", 0),
                              finite_attribute(node, "swiglu_limit", INFINITY)};
  require(activation.limit > 0, "swiglu_limit must be positive, not ", activation.limit);
  return activation;
}

Activation read_activation(const Node& node, Fusion fusion) {
  const std::string name = node.string_attribute("activation_type").value_or("relu");
  const Activation gated = read_constants(node);
  const bool has_fc3 = bool(node.input(kFc3));
  if (name == "swiglu") {
    require(has_fc3 == (fusion == Fusion::separate), "swiglu with swiglu_fusion=", int(fusion),
            has_fc3 ? " takes no" : " needs", " fc3_experts_weights");
    return gated;
  }
  const Activation plain{activation_kind(name, {"relu", "gelu", "silu", "swiglu", "identity"})};
  require(fusion == Fusion::separate, "swiglu_fusion=", int(fusion),
          " needs the activation_type swiglu, not ", name);
  if (name == "silu") return has_fc3 ? gated : plain;
  require(!has_fc3, "fc3_experts_weights needs the activation_type swiglu or silu, not ", name);
  return plain;
}

ExpertContract read_contract(const Node& node) {
  require_inputs(node,
                 {"input", "router_logits", "fc1_experts_weights", "fc1_experts_bias", "fc2_experts_weights",
                  "fc2_experts_bias", "fc3_experts_weights", "fc3_experts_bias", "router_weights"},
                 kOptionalInputs);
  const int64_t version = node.int_attribute("block_layout_version").value_or(1);
  require(version == 1, "block_layout_version must be 1, not ", version);
  const Fusion fusion = read_fusion(node);

  // The formats come first, since the shapes of one that is refused follow other rules.
  for (const char* key : {"fc1_format", "fc2_format"}) read_format(node, key);
  const Shape& fc1 = expert_weights_shape(node.input(kFc1), "fc1_experts_weights", 4);
  const Shape& fc2 = expert_weights_shape(node.input(kFc2), "fc2_experts_weights", 4);
  const int64_t width = fc2[1], inner = inner_size(fc1[1], fusion);

  ExpertContract contract{.scores_name = "router_logits", .mixing_input = kMixing, .check_scales = true};
  ExpertLayer& layer = contract.layer;
  layer.experts = count_experts(fc1[0]);
  layer.routing = read_routing(node, layer.experts, false);
  layer.activation = read_activation(node, fusion);
  read_projection(node, "fc1", kFc1, fc1[1], width, kGate, contract);
  read_projection(node, "fc2", kFc2, width, inner, kDown, contract);
  if (node.input(kFc3)) {
    read_projection(node, "fc3", kFc3, inner, width, kUp, contract);
  } else {
    require(!node.string_attribute("fc3_format"), "fc3_format is set, but there is no fc3_experts_weights");
    require(!node.floats_attribute("fc3_expert_scales"),
            "fc3_expert_scales is set, but there is no fc3_experts_weights");
    require(!node.input(kFc3Bias), "fc3_experts_bias is given, but there is no fc3_experts_weights");
  }
  fuse_gate_and_up(fusion, contract);
  check_expert_inputs(node, contract);
  return contract;
}

void check(const Node& node, Session&) {
  require_known_attributes(
      node, {"k", "activation_type", "normalize_routing_weights", "swiglu_fusion", "activation_alpha",
             "activation_beta", "swiglu_limit", "fc1_format", "fc2_format", "fc3_format", "fc1_expert_scales",
             "fc2_expert_scales", "fc3_expert_scales", "block_layout_version"});
  read_contract(node);
}

std::unique_ptr<Kernel> create(const Node& node, Session& session) {
  const ExpertContract contract = read_contract(node);
  if (!contract.layer.gated() && has_swiglu_constants(node)) {
    session.log()(Severity::warning,
                  concat(node.name, ": activation_alpha, activation_beta and swiglu_limit ",
                         "have no effect on an activation without a gate"));
  }
  return create_expert_kernel(node, contract, session);
}

}  // namespace

Operator block_quantized_moe() {
  return {.domain = "pkg.nxrt",
          .name = "BlockQuantizedMoE",
          .on_cpu = true,
          .host_inputs = {kFc1, kFc1Bias, kFc2, kFc2Bias, kFc3, kFc3Bias},
          .schema = Schema{kOptionalInputs, infer_expert_output},
          .check = check,
          .create = create};
}

}  // namespace spillway::ops
