// The forms of MatMulNBits whose stored columns are not in the order that the product needs: with each
// block's columns side by side, and matching the activations'.
#pragma once

#include <mutex>

#include "ops/session.h"

namespace spillway::ops {

class ColumnOrder {
 public:
  // `g_idx` gives each column's block. The weights are sorted by it once, and the activations in each run.
  // Null where they are sorted already.
  static std::unique_ptr<ColumnOrder> of_groups(const Value& g_idx, int columns, int block, int bits);
  // The prepacking for sm_90 only shuffles columns within 16 bytes, so the activations can follow it.
  static std::unique_ptr<ColumnOrder> of_sm90(int columns, int bits);

  ColumnOrder(std::vector<int32_t> order, int bits_to_sort) : order_(std::move(order)), bits_(bits_to_sort) {}

  // Replaces both by what the product is to read. `codes` has `rows` rows, and is the same in every call.
  void apply(Tensor& input, Tensor& codes, int rows, const Session& session, Context& context);

 private:
  void prepare(const Tensor& codes, int rows, const Session& session);

  const std::vector<int32_t> order_;  // where each column comes from
  const int bits_;                    // of the weights, or 0 if they stay as they are
  std::once_flag prepared_;
  cuda::Owned<uint8_t> order_on_device_, sorted_;
};

}  // namespace spillway::ops
