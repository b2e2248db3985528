// The list of operators.
#include "ops/operator.h"

namespace spillway::ops {

std::span<const Operator> operators() {
  static const std::vector<Operator> all = [] {
    std::vector<Operator> list;
    return list;
  }();
  return all;
}

}  // namespace spillway::ops
