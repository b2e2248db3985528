// The list of operators.
#include "ops/attention/sparse/list.h"
#include "ops/contract/ragged.h"
#include "ops/norm/hyper_connection.h"
#include "ops/onnx/dense/list.h"
#include "ops/onnx/standard/list.h"
#include "ops/quantized/packed_contract.h"
#include "ops/recurrent/verify/list.h"

namespace spillway::ops {

std::span<const Operator> operators() {
  static const std::vector<Operator> all = [] {
    std::vector<Operator> list = {
        gather_packed(),          matmul_packed(), moe_packed(), block_quantized_moe(),
        gather_block_quantized(), matmul_nbits(),  moe(),        qmoe()};
    // The same contracts in a domain of our own, where no runtime's schema stands in their way.
    for (Operator op : {gather_packed(), matmul_packed(), moe_packed()}) {
      op.domain = "ai.spillway";
      list.push_back(op);
    }
    list.push_back(experts());
    list.push_back(experts_with_shared());
    list.push_back(group_query_attention());
    list.push_back(route_scores());
    add_cached_attention_operators(list);
    add_dense_product_operators(list);
    add_entry_operators(list);
    add_residual_operators(list);
    add_stream_operators(list);
    add_slot_operators(list);
    if constexpr (kWithCuda) {
      list.push_back(group_router());
      list.push_back(linear());
      list.push_back(paged_attention());
      list.push_back(spelled_out_attention());
      add_causal_conv_operators(list);
      add_dense_attention_operators(list);
      add_dense_operators(list);
      add_elementwise_operators(list);
      add_hyper_connection_operators(list);
      add_matmul_operators(list);
      add_norm_operators(list);
      add_packed_attention_operators(list);
      list.push_back(mamba2_verify());
      list.push_back(speculative_prefix_commit());
      add_recurrence_operators(list);
      add_reducing_operators(list);
      add_rotary_operators(list);
      add_sparse_attention_operators(list);
      add_shared_expert_operators(list);
      add_standard_operators(list);
    }
    return list;
  }();
  return all;
}

}  // namespace spillway::ops
