// What a Mixture-of-Experts operator lowers to, and the rules that those operators share.
#pragma once

#include <initializer_list>
#include <string_view>

#include "formats/experts.h"
#include "ops/node.h"

namespace spillway::ops {

// Inputs 0 and 1 of every such node are the activations and the scores; other numbers below are inputs too.
struct ExpertContract {
  struct Source {
    int parts[kParts] = {-1, -1, -1}, bias = -1, factor = -1;
    bool transposed = false;     // the codes are nibbles [experts, columns, rows]
    std::vector<float> factors;  // where an attribute gives them, in place of the input `factor`
  };

  ExpertLayer layer;  // without its planes
  Source sources[kProjections];
  const char* scores_name;
  int mixing_input = -1, choice_bias_input = -1;
  bool check_scales = false, has_one_output = true;
  bool may_be_prepacked = false;  // the banks' formats are raw integers, but nothing has said so
};

// The shape of an input that must be a constant, and not empty.
const Shape& constant_shape(const Value& value, std::string_view what, int rank);
// The same for packed experts.
const Shape& expert_weights_shape(const Value& weights, const char* what, int rank);

// These check the number of experts, and the attributes k and normalize_routing_weights.
int count_experts(int64_t size);
Routing read_routing(const Node& node, int experts, bool normalize_by_default);

float finite_attribute(const Node& node, const char* key, float default_value);

// Of the activation_type `name`, which must be one of `known`.
Activation::Kind activation_kind(const std::string& name, std::initializer_list<std::string_view> known);
// Whether activation_alpha, activation_beta or swiglu_limit differs from its default.
bool has_swiglu_constants(const Node& node);

// For a bank that has its rows. The input may be absent.
void read_bias(const Node& node, int input, const std::string& fc, Projection projection,
               ExpertContract& contract);

// An attribute with one factor for each expert, which may be absent.
void read_factors(const Node& node, const std::string& key, Projection projection, ExpertContract& contract);

// The attribute swiglu_fusion: how fc1 holds the rows of gate and up.
enum class Fusion { separate, interleaved, halves };
Fusion read_fusion(const Node& node);
int64_t inner_size(int64_t fc1_rows, Fusion fusion);
// Makes gate and up of a gate that was read as the whole of fc1.
void fuse_gate_and_up(Fusion fusion, ExpertContract& contract);

// Checks the types and the declared shapes of the activations, scores and mixing values.
void check_expert_inputs(const Node& node, const ExpertContract& contract);
void check_router(const Shape& shape, int rows, int experts, const char* what);

Value infer_expert_output(const Node& node);

}  // namespace spillway::ops
