// The inputs by which ai.spillway's operators find a ragged batch in a pool of pages.
#pragma once

#include "ops/contract/ragged.h"
#include "problems/entries.h"

namespace spillway::ops {

// Four inputs of the graph, which no node may compute:
//   pool    [planes, pages, heads, rows, head size], with a row for each of 64 tokens or of their entries
//   table   [sequences or more, any]: the page of each 64 tokens
//   starts  [sequences + 1]: where each sequence's tokens begin
//   pasts   [sequences]: how many it has had
class PagedBatch {
 public:
  static constexpr int kPool = 0, kTable = 1, kStarts = 2, kPasts = 3, kInputs = 4;

  // Checks the types of the inputs from `first` on. Returns the node's place in the pool.
  static int read_layer(const Node& node, int first, const char* attribute = "layer") {
    require_type(node, node.input(0).type, {first + kPool});
    require_type(node, DType::i32, {first + kTable, first + kStarts, first + kPasts});
    return ranged_attribute(node, attribute, 0, 0, 1 << 16);
  }

  // The pool must have at least so many planes.
  PagedBatch(Context& context, int first, int planes, int heads, int head_size,
             int rows = problems::kPageTokens)
      : pool_(context.input(first + kPool)) {
    using problems::kPageTokens;
    const Tensor table = context.input(first + kTable), lengths = context.input(first + kPasts);
    sequences = limited(lengths.shape.elements(), 1, problems::kMaxAttentionBatch, "the number of sequences");
    starts = input_data<int32_t>(context, first + kStarts, "starts", {sequences + 1});
    pasts = lengths.as<int32_t>();
    require(rows_in(table, "table") >= sequences, "table must have a row for each of ", sequences,
            " sequences, got ", table.shape);
    const Shape& shape = pool_.shape;
    require(shape.rank() == 5 && shape[0] >= planes && shape[2] == heads && shape[3] == rows &&
                shape[4] == head_size,
            "pool must be [at least ", planes, ", pages, ", heads, ", ", rows, ", ", head_size, "], got ",
            shape);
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

// Such inputs for a pool of entries, with the attributes `entry_layer` and `ratio`.
class EntryPool {
 public:
  EntryPool(const Node& node, int first)
      : first_(first),
        layer_(PagedBatch::read_layer(node, first, "entry_layer")),
        ratio_(ranged_attribute(node, "ratio", 0, 1, problems::kMaxEntryTokens)) {}

  PagedBatch bind(Context& context, int size, problems::Entries& entries) const {
    entries = {.ratio = ratio_, .size = size};
    const PagedBatch batch(context, first_, layer_ + 1, 1, size, entries.per_page());
    entries.data = batch.plane(layer_);
    entries.pages = batch.pages;
    return batch;
  }

 private:
  int first_, layer_, ratio_;
};

// From the output of Rotations, which may be absent, and from what `read_preparation` has put in `rotary`.
inline problems::Turn turn_of(const Tensor& rotations, int tokens, int size, const problems::Rotary& rotary) {
  if (!rotations) return {};
  const Shape& shape = rotations.shape;
  require(shape.rank() == 3 && shape[0] == 2 && shape[1] == tokens && 2 * shape[2] <= size - rotary.offset,
          "rotations must be [2, ", tokens, ", at most half a head], got ", shape);
  return {rotations.data, tokens, static_cast<int>(shape[2]), rotary.offset, rotary.interleaved};
}

}  // namespace spillway::ops
