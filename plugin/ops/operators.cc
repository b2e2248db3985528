// The list of operators.
#include "ops/decoder.h"
#include "ops/packed_contract.h"

namespace spillway::ops {

std::span<const Operator> operators() {
  static const std::vector<Operator> all = [] {
    std::vector<Operator> list = {
        gather_packed(),          matmul_packed(), moe_packed(), block_quantized_moe(),
        gather_block_quantized(), matmul_nbits(),  moe(),        qmoe()};
    add_attention_operators(list);
    if constexpr (kWithCuda) {
      list.push_back(group_router());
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
