// The list of operators.
#include "ops/decoder.h"
#include "ops/packed_contract.h"

namespace spillway::ops {

std::span<const Operator> operators() {
  static const std::vector<Operator> all = [] {
    std::vector<Operator> list = {gather_packed(), matmul_packed(), moe_packed(), block_quantized_moe()};
    add_attention_operators(list);
    if constexpr (kWithCuda) {
      add_elementwise_operators(list);
      add_matmul_operators(list);
      add_norm_operators(list);
      add_rearranging_operators(list);
      add_shape_operators(list);
    }
    return list;
  }();
  return all;
}

}  // namespace spillway::ops
