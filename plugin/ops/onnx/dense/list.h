// The operators of vision, speech and encoder models that are more than elementwise.
#pragma once

#include "ops/operator.h"

namespace spillway::ops {

void add_convolution_operators(std::vector<Operator>& list);
void add_einsum_operators(std::vector<Operator>& list);
void add_normalization_operators(std::vector<Operator>& list);
void add_pooling_operators(std::vector<Operator>& list);
void add_recurrent_layers(std::vector<Operator>& list);
void add_resizing_operators(std::vector<Operator>& list);
void add_sampling_operators(std::vector<Operator>& list);
Operator matmul_integer();

inline void add_dense_operators(std::vector<Operator>& list) {
  add_convolution_operators(list);
  add_einsum_operators(list);
  add_normalization_operators(list);
  add_pooling_operators(list);
  add_recurrent_layers(list);
  add_resizing_operators(list);
  add_sampling_operators(list);
  list.push_back(matmul_integer());
}

}  // namespace spillway::ops
