// ai.spillway's CachedAttention and LatentAttention, and the Rotations that they take.
#include "cpu/attention.h"
#include "cpu/rows.h"
#include "cuda/attention/sparse/attention.h"
#include "cuda/norm/rows.h"
#include "ops/attention/contract.h"
#include "ops/attention/pool.h"

namespace spillway::ops {
namespace {

class Rotations : public Kernel {
 public:
  enum Input { kPositions, kFrequencies };

  Rotations(const Node& node, const Session& session)
      : device_(session.device()),
        type_(activation_type(type_attribute(node, "to"), session)),
        magnitude_(node.float_attribute("magnitude").value_or(1)) {
    require_type(node, DType::i32, {kPositions});
    require_type(node, DType::f64, {kFrequencies});
  }

  void run(Context& context) override {
    const Tensor positions = context.input(kPositions), frequencies = context.input(kFrequencies);
    const int tokens = narrow<int>(positions.shape.elements(), "the number of tokens");
    const int pairs =
        limited(frequencies.shape.elements(), 1, problems::kMaxHeadSize / 2, "the number of frequencies");
    const problems::Rotations p{positions.as<int32_t>(),
                                frequencies.as<double>(),
                                context.output(0, {2, tokens, pairs}).data,
                                type_,
                                tokens,
                                pairs,
                                magnitude_};
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer(const Node& node) {
    return {.type = type_attribute(node, "to"), .shape = Shape{2, -1, -1}};
  }

 private:
  Device device_;
  DType type_;
  float magnitude_;
};

// Attention that writes the new keys and values into `pool`, which is
// [2 x layers, pages, kv_heads, 64, head size], with a layer's keys before its values. Where the keys
// are the values too, a layer has only the first.
// With the attribute store_only, that is all that is wanted of it, and its output means nothing.
class PoolKernel : public Kernel {
 protected:
  // Three inputs with the new tokens come before these.
  enum { kPool = 3, kRotations = kPool + PagedBatch::kInputs, kOwnInputs };

  PoolKernel(const Node& node, const Session& session)
      : fixed_(read_attention(node, nullptr)),
        device_(session.device()),
        stores_only_(flag(node, "store_only")),
        layer_(PagedBatch::read_layer(node, kPool)) {
    activation_type(fixed_.type, session);
    require_type(node, fixed_.type, {1, 2, kRotations});
    require(fixed_.scoring.scale > 0, "scale must be given");
    read_preparation(node, fixed_);
    fixed_.scoring.causal = flag(node, "causal", true) || stores_only_;
    if (stores_only_) fixed_.scoring.window = 1;
  }

  problems::Attention begin(Context& context) const {
    problems::Attention p = fixed_;
    p.tokens = limited(rows_in(context.input(0), "query"), 0, problems::kMaxAttentionLength / p.heads,
                       "the number of tokens");
    return p;
  }

  void finish(Context& context, problems::Attention& p, const problems::Selection& selection = {}) const {
    bind_sequences(context, p);
    const problems::Turn turn = turn_of(context.input(kRotations), p.tokens, p.head_size, p.rotary);
    bind_rotations(turn, p);
    const int width = p.heads * p.value_size;
    p.output = context.output(0, {p.tokens, width}).data;
    p.output_strides = problems::Strides::by_token(0, width, p.value_size);
    const problems::TurnBack back{p.output, turn, p.type, p.heads, p.value_size};
    if (device_ == Device::cpu) {
      cpu::attend(p, context.parallel(), selection);
      if (turns_back_) cpu::run(back, context.parallel());
    } else if constexpr (kWithCuda) {
      const bool is_dense = !selection.counts && (p.latent.used || p.value.data);
      is_dense ? run_attention(p, context) : run_sparse(p, selection, context);
      if (turns_back_) cuda::run(back, context.stream());
    }
  }

  static void bind_heads(const problems::View& view, problems::Heads& heads) {
    require((view.row_step | view.group_step) % 8 == 0,
            "rows and heads must be a multiple of 8 elements apart");
    heads.data = view.data;
    heads.strides = {0, view.group_step, view.row_step};
  }

  problems::Attention fixed_;  // what the attributes settle
  const Device device_;
  const bool stores_only_;
  bool has_values_ = false;
  bool turns_back_ = false;  // each result, by its token's rotation

 private:
  static void run_sparse(problems::Attention& p, const problems::Selection& selection, Context& context) {
    if constexpr (kWithCuda) {
      if (!complete(p, context)) return;
      cuda::SparseAttention sparse{
          p, p.type, p.type, p.type, selection.indices, selection.counts, selection.width};
      const problems::Entries& entries = selection.entries;
      sparse.local = entries.data || !selection.counts;
      sparse.selects_auxiliary = entries.data != nullptr;
      if (entries.data)
        sparse.auxiliary = {entries.data, entries.data, {}, entries.capacity(), nullptr, entries};
      cuda::attend(sparse, context.scratch(cuda::workspace_bytes(sparse)), context.stream());
    }
  }

  void bind_sequences(Context& context, problems::Attention& p) const {
    const int planes = has_values_ ? 2 : 1;
    const int row = p.grouped.bits ? p.grouped.bytes(p.head_size) / size_of(p.type) : p.head_size;
    const PagedBatch batch(context, kPool, planes * (layer_ + 1), p.kv_heads, row);
    p.batch = batch.sequences;
    p.lengths = {.starts = batch.starts, .pasts = batch.pasts, .settled = true};
    p.pages = batch.pages;
    p.present = {batch.plane(planes * layer_), batch.plane(planes * (layer_ + 1) - 1),
                 p.pages.per_entry * problems::kPageTokens,
                 problems::Strides::by_head(p.kv_heads, problems::kPageTokens, row)};
  }

  static void bind_rotations(const problems::Turn& turn, problems::Attention& p) {
    if (!turn.table) return;
    check_pairs(turn.pairs);
    p.rotary.cos = turn.table;
    p.rotary.sin = static_cast<const uint8_t*>(turn.table) + int64_t{p.tokens} * turn.pairs * size_of(p.type);
    p.rotary.length = p.tokens;
    p.rotary.pairs = turn.pairs;
    p.rotary.by_token = true;
  }

  int layer_;  // within the pool
};

Value infer_attention(const Node& node) {
  return rows_of(node, node.input(0).type, Columns(node, "query_columns").width());
}

// Without a value, the key is the value too. A rotated one then passes its position on to the result, and
// so that is turned back by the query's.
// `indices`, `counts` and a pool of entries say what each token sees, as problems::Selection describes.
// After that pool comes the output of the Compress that fills it, so that this runs later.
// With `cache_bits`, the pool's rows are problems::GroupedRows, in as many elements as those take.
class CachedAttention : public PoolKernel {
 public:
  enum { kQuery, kKey, kValue, kQueryNorm = kOwnInputs, kKeyNorm, kSinks, kIndices, kCounts, kEntries };

  CachedAttention(const Node& node, const Session& session)
      : PoolKernel(node, session),
        query_(node, "query_columns"),
        key_(node, "key_columns"),
        value_(node, node.input(kValue) ? "value_columns" : "key_columns") {
    require_type(node, fixed_.type, {kQueryNorm, kKeyNorm, kSinks});
    require(key_.size == query_.size && value_.size == query_.size && value_.groups == key_.groups &&
                query_.groups % key_.groups == 0,
            "the heads of query, key and value do not go together");
    has_values_ = bool(node.input(kValue));
    turns_back_ = !has_values_ && node.input(kRotations);
    fixed_.heads = query_.groups;
    fixed_.kv_heads = key_.groups;
    fixed_.head_size = fixed_.value_size = check_head_size(query_.size, fixed_);
    fixed_.scoring.has_sink = bool(node.input(kSinks));
    if (!stores_only_) read_selection(node);
    if (const int bits = ranged_attribute(node, "cache_bits", 0, 0, 8)) {
      require((bits == 4 || bits == 8) && has_values_ && !node.input(kCounts) &&
                  query_.size % problems::GroupedRows::kGroup == 0,
              "cache_bits must be 4 or 8, and needs values, no selection, and heads of a multiple of 32");
      fixed_.grouped.bits = bits;
    }
  }

  void run(Context& context) override {
    problems::Attention p = begin(context);
    bind_heads(query_.in(context.input(kQuery), p.tokens, "query"), p.query);
    bind_heads(key_.in(context.input(kKey), p.tokens, "key"), p.key);
    if (has_values_) bind_heads(value_.in(context.input(kValue), p.tokens, "value"), p.value);
    bind_norms(context, p, kQueryNorm);
    p.scoring.sink = input_data(context, kSinks, "sinks", {p.heads});
    finish(context, p, stores_only_ ? problems::Selection{} : bind_selection(context, p));
  }

 private:
  void read_selection(const Node& node) {
    require_type(node, DType::i32, {kIndices, kCounts});
    require(fixed_.scoring.causal || !node.input(kCounts), "a selection needs causal attention");
    if (node.input(kEntries)) {
      require(node.input(kCounts) && key_.groups == 1, "entries need counts, and one head of keys");
      require_pairs(node, {kEntries, kEntries + 1, kEntries + 2});
      entries_.emplace(node, kEntries);
    } else {
      require_pairs(node, {kIndices});
      require(!node.input(kIndices) || fixed_.scoring.window == problems::kMaxAttentionLength,
              "selected keys cannot go with a window");
    }
  }

  problems::Selection bind_selection(Context& context, const problems::Attention& p) const {
    problems::Selection selection{.counts = input_data<int32_t>(context, kCounts, "counts", {p.tokens})};
    if (entries_) {
      const PagedBatch batch = entries_->bind(context, p.head_size, selection.entries);
      require(batch.sequences == context.input(kPool + PagedBatch::kPasts).shape.elements(),
              "keys and entries must be of the same sequences");
      selection.width = selection.entries.capacity();
    }
    if (const Tensor indices = context.input(kIndices)) {
      require(rows_in(indices, "indices") == p.tokens, "indices must have a row for each token, got ",
              indices.shape);
      selection.indices = indices.as<int32_t>();
      selection.width = limited(indices.shape[1], 1, 1 << 24, "the width of indices");
    }
    return selection;
  }

  Columns query_, key_, value_;
  std::optional<EntryPool> entries_;
};

// The pool has keys alone, [layers, pages, 1, 64, key size]. A key is a latent, which takes an RMS norm and
// is the value too, and then the columns that rotate. The queries come in the same two parts.
class LatentAttention : public PoolKernel {
 public:
  enum { kQuery, kRotating, kKey, kNormWeight = kOwnInputs };

  LatentAttention(const Node& node, const Session& session)
      : PoolKernel(node, session),
        query_(node, "query_columns"),
        rotating_(node, "rotating_columns"),
        key_(node, "key_columns") {
    require_type(node, DType::f32, {kNormWeight});
    require(
        rotating_.groups == query_.groups && key_.groups == 1 && key_.size == query_.size + rotating_.size,
        "the heads of the queries' two parts and of the key do not go together");
    check_latent_sizes(key_.size, query_.size);
    fixed_.heads = query_.groups;
    fixed_.kv_heads = 1;
    fixed_.head_size = key_.size;
    fixed_.value_size = fixed_.rotary.offset = query_.size;
    fixed_.latent.used = true;
  }

  void run(Context& context) override {
    problems::Attention p = begin(context);
    bind_heads(query_.in(context.input(kQuery), p.tokens, "query"), p.query);
    bind_heads(rotating_.in(context.input(kRotating), p.tokens, "rotating"), p.latent.rotating);
    bind_heads(key_.in(context.input(kKey), p.tokens, "key"), p.key);
    p.latent.norm_weight = input_data<float>(context, kNormWeight, "norm_weight", {p.value_size});
    data_of(context.input(kRotations), "rotations", {2, p.tokens, rotating_.size / 2});
    finish(context, p);
  }

 private:
  Columns query_, rotating_, key_;
};

}  // namespace

void add_cached_attention_operators(std::vector<Operator>& list) {
  list.push_back(ragged_operator<Rotations>("Rotations", {false, false}, Rotations::infer));
  std::vector<bool> optional(CachedAttention::kEntries + PagedBatch::kInputs + 1, true);
  for (const int input : {0, 1, 3, 4, 5, 6}) optional[input] = false;
  list.push_back(ragged_operator<CachedAttention>("CachedAttention", optional, infer_attention));
  list.push_back(
      ragged_operator<LatentAttention>("LatentAttention", std::vector<bool>(9, false), infer_attention));
}

}  // namespace spillway::ops
