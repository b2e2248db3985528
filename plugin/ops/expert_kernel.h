// What a Mixture-of-Experts contract lowers to, and the one kernel that runs it.
#pragma once

#include "formats/experts.h"
#include "ops/operator.h"

namespace spillway::ops {

// Inputs 0 and 1 of every such node are the activations and the scores; other numbers below are inputs too.
struct ExpertContract {
  // Row j of a bank is row first + j * step of each expert in its tensors, so two banks can share them.
  struct Source {
    int weights = -1, bias = -1;
    int first = 0, step = 1;
  };

  ExpertLayer layer;  // without its planes
  Source sources[kProjections];
  const char* scores_name;
  int mixing_input;
  bool check_scales = false;
};

// The shape of a constant input that holds packed experts.
const Shape& expert_weights_shape(const Value& weights, const char* what, int rank);

// These check the number of experts, and the attributes k and normalize_routing_weights.
int count_experts(int64_t size);
Routing read_routing(const Node& node, int experts, bool normalize_by_default);

float finite_attribute(const Node& node, const char* key, float default_value);

// Checks the types and the declared shapes of the activations, scores and mixing values.
void check_expert_inputs(const Node& node, const ExpertContract& contract);

std::unique_ptr<Kernel> create_expert_kernel(const Node& node, const ExpertContract& contract,
                                             Session& session);

Value infer_expert_output(const Node& node);

}  // namespace spillway::ops
