// The list of operators.
#include "ops/decoder.h"

namespace spillway::ops {

std::span<const Operator> operators() {
  static const std::vector<Operator> all = [] {
    std::vector<Operator> list;
    if constexpr (kWithCuda) {
      add_elementwise_operators(list);
      add_norm_operators(list);
    }
    return list;
  }();
  return all;
}

}  // namespace spillway::ops
