// The inputs by which ai.spillway's operators find a ragged batch in a pool of pages.
#pragma once

#include "ops/contract/ragged.h"
#include "problems/attention.h"

namespace spillway::ops {

// Four inputs of the graph, which no node may compute:
//   pool    [planes, pages, heads, 64, head size], which the operator writes to
//   table   [sequences or more, any]: the page of each 64 tokens
//   starts  [sequences + 1]: where each sequence's tokens begin
//   pasts   [sequences]: how many it has had
class PagedBatch {
 public:
  enum Input { kPool, kTable, kStarts, kPasts, kInputs };

  // Checks the types of the inputs from `first` on. Returns the node's place in the pool.
  static int read_layer(const Node& node, int first) {
    require_type(node, node.input(0).type, {first + kPool});
    require_type(node, DType::i32, {first + kTable, first + kStarts, first + kPasts});
    return ranged_attribute(node, "layer", 0, 0, 1 << 16);
  }

  // The pool must have at least so many planes.
  PagedBatch(Context& context, int first, int planes, int heads, int head_size)
      : pool_(context.input(first + kPool)) {
    using problems::kPageTokens;
    const Tensor table = context.input(first + kTable), lengths = context.input(first + kPasts);
    sequences = limited(lengths.shape.elements(), 1, problems::kMaxAttentionBatch, "the number of sequences");
    starts = input_data<int32_t>(context, first + kStarts, "starts", {sequences + 1});
    pasts = lengths.as<int32_t>();
    require(rows_in(table, "table") >= sequences, "table must have a row for each of ", sequences,
            " sequences, got ", table.shape);
    const Shape& shape = pool_.shape;
    require(shape.rank() == 5 && shape[0] >= planes && shape[2] == heads && shape[3] == kPageTokens &&
                shape[4] == head_size,
            "pool must be [at least ", planes, ", pages, ", heads, ", ", kPageTokens, ", ", head_size,
            "], got ", shape);
    pages = {.table = table.as<int32_t>(),
             .per_entry =
                 limited(table.shape[1], 1, problems::kMaxAttentionLength / kPageTokens, "the table's width"),
             .size = kPageTokens,
             .count = limited(shape[1], 1, INT32_MAX, "the number of pages"),
             .mapped = true};
  }

  void* plane(int index) const { return pool_.as<uint8_t>() + index * (pool_.bytes() / pool_.shape[0]); }

  int sequences;
  const int32_t *starts, *pasts;
  problems::Pages pages;

 private:
  Tensor pool_;
};

}  // namespace spillway::ops
