// The families of ONNX's operators that need no library.
#pragma once

#include "ops/operator.h"

namespace spillway::ops {

void add_arithmetic_operators(std::vector<Operator>& list);
void add_generating_operators(std::vector<Operator>& list);
void add_indexing_operators(std::vector<Operator>& list);
void add_random_operators(std::vector<Operator>& list);
void add_rearranging_operators(std::vector<Operator>& list);
void add_selecting_operators(std::vector<Operator>& list);
void add_shape_operators(std::vector<Operator>& list);

inline void add_standard_operators(std::vector<Operator>& list) {
  add_arithmetic_operators(list);
  add_generating_operators(list);
  add_indexing_operators(list);
  add_random_operators(list);
  add_rearranging_operators(list);
  add_selecting_operators(list);
  add_shape_operators(list);
}

}  // namespace spillway::ops
