#include "ops/quantized/expert_contract.h"

#include <algorithm>

#include "ops/quantized/packed_contract.h"

namespace spillway::ops {

const Shape& constant_shape(const Value& value, std::string_view what, int rank) {
  decline_unless(value.constant && value.shape, what, " must be a constant initializer");
  const Shape& shape = *value.shape;
  require(shape.rank() == rank, what, " must have ", rank, " dimensions, but its shape is ", shape);
  require(shape.elements() > 0, what, " is empty: its shape is ", shape);
  return shape;
}

const Shape& expert_weights_shape(const Value& weights, const char* what, int rank) {
  require_bytes(weights, what);
  return constant_shape(weights, what, rank);
}

int count_experts(int64_t size) {
  require(size <= kMaxExperts, "there can be at most ", kMaxExperts, " experts, not ", size);
  return static_cast<int>(size);
}

Routing read_routing(const Node& node, int experts, bool normalize_by_default) {
  const int64_t top_k = node.int_attribute("k").value_or(1), most = std::min(experts, kMaxTopK);
  require(top_k >= 1 && top_k <= most, "k must be from 1 to ", most, " with ", experts, " experts, not ",
          top_k);
  const int64_t normalize = node.int_attribute("normalize_routing_weights").value_or(normalize_by_default);
  require(normalize == 0 || normalize == 1, "normalize_routing_weights must be 0 or 1, not ", normalize);
  return {static_cast<int>(top_k), normalize == 1};
}

float finite_attribute(const Node& node, const char* key, float default_value) {
  const std::optional<float> value = node.float_attribute(key);
  if (value) require(std::isfinite(*value), key, " must be finite, not ", *value);
  return value.value_or(default_value);
}

Activation::Kind activation_kind(const std::string& name, std::initializer_list<std::string_view> known) {
  std::string list;
  for (const std::string_view& each : known)
    list += concat(list.empty() ? "" : &each == known.end() - 1 ? " or " : ", ", each);
  require(std::ranges::count(known, name) > 0, "activation_type must be ", list, ", not '", name, "'");
  using enum Activation::Kind;
  if (name == "silu" || name == "swiglu") return silu;
  if (name == "gelu" || name == "geglu") return gelu;
  return name == "relu" ? relu : name == "identity" ? identity : relu2;
}

bool has_swiglu_constants(const Node& node) {
  return node.float_attribute("activation_alpha").value_or(1) != 1 ||
         node.float_attribute("activation_beta").value_or(0) != 0 ||
         node.float_attribute("swiglu_limit").value_or(INFINITY) != INFINITY;
}

void read_bias(const Node& node, int input, const std::string& fc, Projection projection,
               ExpertContract& contract) {
  const Value& bias = node.input(input);
  if (!bias) return;
  const std::string name = fc + "_experts_bias";
  Bank& bank = contract.layer.banks[projection];
  require_float(bias, name.c_str());
  decline_unless(bias.constant && bias.shape, name, " must be a constant initializer");
  require_shape(*bias.shape, {contract.layer.experts, bank.rows}, name);
  bank.bias_type = bias.type;
  contract.sources[projection].bias = input;
}

void read_factors(const Node& node, const std::string& key, Projection projection, ExpertContract& contract) {
  const auto factors = node.floats_attribute(key.c_str());
  if (!factors) return;
  const int experts = contract.layer.experts;
  require(std::ssize(*factors) == experts, key, " must hold ", experts, " numbers, not ", factors->size());
  for (const float factor : *factors) require(std::isfinite(factor), key, " must be finite, not ", factor);
  contract.sources[projection].factors = *factors;
}

Fusion read_fusion(const Node& node) {
  const int64_t fusion = node.int_attribute("swiglu_fusion").value_or(0);
  require(fusion >= 0 && fusion <= 2, "swiglu_fusion must be 0, 1 or 2, not ", fusion);
  return static_cast<Fusion>(fusion);
}

int64_t inner_size(int64_t fc1_rows, Fusion fusion) {
  if (fusion == Fusion::separate) return fc1_rows;
  require(fc1_rows % 2 == 0, "fused fc1_experts_weights must have an even number of rows, not ", fc1_rows);
  return fc1_rows / 2;
}

void fuse_gate_and_up(Fusion fusion, ExpertContract& contract) {
  if (fusion == Fusion::separate) return;
  Bank &gate = contract.layer.banks[kGate], &up = contract.layer.banks[kUp];
  gate.rows /= 2, gate.step = fusion == Fusion::interleaved ? 2 : 1;
  up = gate;
  up.first = fusion == Fusion::interleaved ? 1 : gate.rows;
  contract.sources[kUp] = contract.sources[kGate];
}

void check_expert_inputs(const Node& node, const ExpertContract& contract) {
  const Value &input = node.input(0), &scores = node.input(1), &mixing = node.input(contract.mixing_input);
  require_float(input, "input");
  require(scores.type == DType::f32 || scores.type == input.type, contract.scores_name,
          " must be float32 or of the input's type, ", input.type, ", not ", scores.type);
  require(!mixing || mixing.type == scores.type, "router_weights must be ", scores.type, " like ",
          contract.scores_name, ", not ", mixing.type);
  const int rows = input.shape ? count_rows(*input.shape, contract.layer.width(), "input") : -1;
  if (scores.shape) check_router(*scores.shape, rows, contract.layer.experts, contract.scores_name);
  if (mixing.shape) check_router(*mixing.shape, rows, contract.layer.experts, "router_weights");
  if (contract.has_one_output) require_output(node, input.type);
}

void check_router(const Shape& shape, int rows, int experts, const char* what) {
  const int own_rows = count_rows(shape, experts, what);
  require(own_rows == rows || own_rows < 0 || rows < 0, what, " must have a row for each of the input's ",
          rows, ", but its shape is ", shape);
}

Value infer_expert_output(const Node& node) {
  return {.type = node.input(0).type, .shape = node.input(0).shape};
}

}  // namespace spillway::ops
