// ai.spillway's CachedIndexer. problems/indexer.h has its formula.
#include "cpu/indexer.h"
#include "cuda/attention/sparse/indexer.h"
#include "ops/attention/pool.h"

namespace spillway::ops {
namespace {

// The pool is [layers, pages, 1, 64, head size + head size / ratio], which gives a page room for its entries.
// The outputs are CachedAttention's `indices` and `counts`. With the attribute store_only they mean nothing.
class CachedIndexer : public Kernel {
 public:
  enum {
    kQuery,
    kKey,
    kPool,
    kRotations = kPool + PagedBatch::kInputs,
    kEntryRotations,
    kQueryNorm,
    kKeyNorm
  };

  CachedIndexer(const Node& node, const Session& session)
      : device_(session.device()),
        query_(node, "query_columns"),
        key_(node, "key_columns"),
        layer_(PagedBatch::read_layer(node, kPool)),
        stores_only_(flag(node, "store_only")),
        fixed_(read_selection(node)) {
    fixed_.type = activation_type(node.input(kQuery).type, session);
    require_type(node, fixed_.type, {kKey, kRotations, kEntryRotations, kQueryNorm, kKeyNorm});
    fixed_.heads = limited(query_.groups, 1, problems::kMaxIndexHeads, "the number of heads");
    fixed_.head_size = limited(query_.size, 1, problems::kMaxIndexHeadSize, "the head size");
    require(key_.groups == 1 && key_.size == query_.size, "the key must be one head like the query's");
    require(fixed_.head_size % std::max(fixed_.ratio, 8) == 0,
            "the head size must be a multiple of 8 and of ratio");
    fixed_.epsilon = node.float_attribute("epsilon").value_or(1e-6f);
  }

  void run(Context& context) override {
    problems::PagedIndexer p = fixed_;
    const int tokens = rows_in(context.input(kQuery), "query");
    const PagedBatch batch(context, kPool, layer_ + 1, 1, p.head_size + p.head_size / p.ratio);
    p.batch = {batch.starts, batch.sequences, tokens, device_ == Device::gpu ? context.fault() : nullptr};
    p.pasts = batch.pasts;
    p.pages = batch.pages;
    p.pool = batch.plane(layer_);
    p.query = query_.in(context.input(kQuery), tokens, "query");
    p.key = key_.in(context.input(kKey), tokens, "key");
    require((p.query.row_step | p.query.group_step | p.key.row_step) % 8 == 0,
            "rows and heads must be a multiple of 8 elements apart");
    p.query_norm = input_data(context, kQueryNorm, "query_norm", {p.head_size});
    p.key_norm = input_data(context, kKeyNorm, "key_norm", {p.head_size});

    const Shape rotations = context.input(kRotations).shape;
    p.pairs = limited(rotations.empty() ? 0 : rotations.back(), 1, p.head_size / 2, "the rotations' width");
    p.rotations = input_data(context, kRotations, "rotations", {2, tokens, p.pairs});
    p.entry_rotations = input_data(context, kEntryRotations, "entry_rotations", {2, tokens, p.pairs});
    p.selection.indices = context.output(0, {tokens, p.selection.width}).as<int32_t>();
    p.selection.counts = context.output(1, {tokens}).as<int32_t>();
    if (stores_only_) p.selection = {};
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, scratch_of(context), context.stream());
  }

  static Value infer_indices(const Node& node) {
    return rows_of(node, DType::i32, read_selection(node).selection.width);
  }

  static Value infer_counts(const Node& node) {
    return {.type = DType::i32, .shape = Shape{infer_indices(node).shape->front()}};
  }

 private:
  static problems::PagedIndexer read_selection(const Node& node) {
    problems::PagedIndexer p{};
    p.ratio = ranged_attribute(node, "ratio", 0, 1, problems::kPageTokens);
    require(problems::kPageTokens % p.ratio == 0, "ratio must divide ", problems::kPageTokens, ", got ",
            p.ratio);
    p.kept = ranged_attribute(node, "kept", 0, 1, problems::kMaxKeptEntries);
    p.selection.width = (p.kept + 1) * p.ratio - 1;
    return p;
  }

  Device device_;
  Columns query_, key_;
  int layer_;  // within the pool
  bool stores_only_;
  problems::PagedIndexer fixed_;  // what the attributes settle
};

}  // namespace

Operator cached_indexer() {
  return ragged_operator<CachedIndexer>("CachedIndexer", std::vector<bool>(10, false),
                                        CachedIndexer::infer_indices, {CachedIndexer::infer_counts});
}

}  // namespace spillway::ops
