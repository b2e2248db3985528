// A dense feed-forward layer beside routed experts.
#pragma once

#include "formats/experts.h"
#include "ops/operator.h"

namespace spillway::ops {

// The node's inputs from `first_input` on are the dense layer's own input, and then the weights, the bias and
// the factor of its gate, of its up and of its down. Its attributes are shared_gate_type and the like. The
// result is output 1, which an offloading GPU computes while `routed` waits for its misses.
std::unique_ptr<Kernel> with_shared_expert(std::unique_ptr<Kernel> routed, const Node& node, int first_input,
                                           Activation activation, Session& session);

// Applies that contract. The layer has one expert, and no data.
ExpertLayer read_shared_expert(const Node& node, int first_input, Activation activation);

}  // namespace spillway::ops
