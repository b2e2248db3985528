// The GPU's operators around the quantized ones, and what their contracts share.
#pragma once

#include <initializer_list>

#include "cuda/walk.h"
#include "ops/operator.h"

namespace spillway::ops {

void add_attention_operators(std::vector<Operator>& list);
void add_elementwise_operators(std::vector<Operator>& list);
void add_norm_operators(std::vector<Operator>& list);

// Completes `entry` for a kernel whose constructor applies the contract to the node.
template <class K>
Operator with_kernel(Operator entry) {
  entry.check = [](const Node& node, Session&) { K{node}; };
  entry.create = [](const Node& node, Session&) -> std::unique_ptr<Kernel> {
    return std::make_unique<K>(node);
  };
  return entry;
}

// Declines the node unless its first input's type is `supported` and the `others`, where present, share it.
void check_types(const Node& node, bool (*supported)(DType), std::initializer_list<int> others = {});

// Counts a negative axis from the back.
int resolve_axis(int64_t axis, int rank);

// NumPy's rule: the common shape, and the walk over it in two dense operands.
struct Broadcast {
  Shape shape;
  cuda::Walk walk;
};

Broadcast broadcast(const Shape& a, const Shape& b);

}  // namespace spillway::ops
