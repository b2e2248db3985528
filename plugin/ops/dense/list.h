// The operators of vision, speech and encoder models that are more than elementwise.
#pragma once

#include "ops/operator.h"

namespace spillway::ops {

void add_convolution_operators(std::vector<Operator>& list);
void add_einsum_operators(std::vector<Operator>& list);
void add_normalization_operators(std::vector<Operator>& list);
void add_pooling_operators(std::vector<Operator>& list);
void add_resizing_operators(std::vector<Operator>& list);

inline void add_dense_operators(std::vector<Operator>& list) {
  add_convolution_operators(list);
  add_einsum_operators(list);
  add_normalization_operators(list);
  add_pooling_operators(list);
  add_resizing_operators(list);
}

}  // namespace spillway::ops
