// ai.spillway's Compress and SelectEntries. problems/entries.h has their formulas.
#include "cpu/entries.h"
#include "cuda/attention/sparse/compress.h"
#include "cuda/attention/sparse/indexer.h"
#include "ops/attention/contract.h"
#include "ops/attention/pool.h"

namespace spillway::ops {
namespace {

Value infer_counts(const Node& node) {
  return {.type = DType::i32, .shape = Shape{rows_of(node, DType::i32, 1).shape->front()}};
}

// Both take the new tokens first, and then these.
enum { kPool = 1, kRotations = kPool + PagedBatch::kInputs, kNorm, kOwnInputs };

class EntryKernel : public Kernel {
 protected:
  EntryKernel(const Node& node, const Session& session)
      : device_(session.device()), type_(activation_type(node.input(0).type, session)), pool_(node, kPool) {
    require_type(node, type_, {kRotations});
    read_preparation(node, preparation_);
  }

  // `size` is that of an entry.
  template <class Problem>
  void bind(Context& context, int size, Problem& p) const {
    const int tokens = rows_in(context.input(0), "the first input");
    const PagedBatch batch = pool_.bind(context, size, p.entries);
    p.batch = {batch.starts, batch.sequences, tokens, device_ == Device::gpu ? context.fault() : nullptr};
    p.pasts = batch.pasts;
    p.type = type_;
    p.epsilon = preparation_.key.epsilon;
    p.turn = turn_of(context.input(kRotations), tokens, size, preparation_.rotary);
  }

  const Device device_;
  const DType type_;
  const EntryPool pool_;

 private:
  problems::Attention preparation_{};  // for its epsilon, and for how to rotate
};

// It writes to the pool, and to `states` [slots, floats] at the attribute `offset` in each row.
class Compress : public EntryKernel {
 public:
  enum { kStates = kOwnInputs, kSlots, kGate, kBias };

  Compress(const Node& node, const Session& session)
      : EntryKernel(node, session),
        key_(node, "key_columns"),
        offset_(ranged_attribute(node, "offset", 0, 0, INT32_MAX)),
        overlaps_(flag(node, "overlaps")),
        for_scoring_(flag(node, "for_scoring")) {
    require_type(node, DType::f32, {kNorm, kStates, kBias});
    require_type(node, DType::i32, {kSlots});
    require_type(node, type_, {kGate});
    require_pairs(node, {kGate});
    if (node.input(kGate)) gate_.emplace(node, "gate_columns");
    require(key_.groups == 1 && (!gate_ || (gate_->groups == 1 && gate_->size == key_.size)),
            "the key and the gate must be one group each, of the same size");
    require(key_.size % (8 << overlaps_) == 0 && key_.size >> overlaps_ <= problems::kMaxHeadSize,
            "an entry's size must be a multiple of 8, up to ", problems::kMaxHeadSize);
  }

  void run(Context& context) override {
    problems::Compress p{.overlaps = overlaps_, .for_scoring = for_scoring_};
    bind(context, key_.size >> overlaps_, p);
    p.key = key_.in(context.input(0), p.batch.tokens, "key");
    if (gate_) p.gate = gate_->in(context.input(kGate), p.batch.tokens, "gate");
    p.bias = input_data<float>(context, kBias, "bias", {p.entries.ratio, p.width()});
    p.norm = input_data<float>(context, kNorm, "norm", {p.entries.size});
    p.slots.of_sequence = input_data<int32_t>(context, kSlots, "slots", {p.batch.sequences});
    bind_states(context.input(kStates), offset_, p.slot_floats(), p.slots);
    p.counts = context.output(0, {p.batch.tokens}).as<int32_t>();
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

 private:
  Columns key_;
  std::optional<Columns> gate_;
  int offset_;
  bool overlaps_, for_scoring_;
};

// It takes the output of Compress so as to run after that. Its own are CachedAttention's `indices` and
// `counts`. With the attribute store_only, nobody wants them and they mean nothing.
class SelectEntries : public EntryKernel {
 public:
  enum { kCompressed = kOwnInputs, kWeights };

  SelectEntries(const Node& node, const Session& session)
      : EntryKernel(node, session),
        query_(node, "query_columns"),
        idle_(flag(node, "store_only")),
        fixed_(read_selection(node)) {
    require_type(node, type_, {kNorm, kWeights});
    fixed_.heads = limited(query_.groups, 1, problems::kMaxIndexHeads, "the number of heads");
    require(query_.size % 8 == 0 && query_.size <= problems::kMaxIndexHeadSize,
            "the head size must be a multiple of 8, up to ", problems::kMaxIndexHeadSize);
    if (node.input(kWeights)) weights_.emplace(node, "weight_columns");
    require(!weights_ || (weights_->groups == 1 && weights_->size == fixed_.heads),
            "there must be a weight for each head");
  }

  void run(Context& context) override {
    problems::SelectEntries p = fixed_;
    bind(context, query_.size, p);
    p.query = query_.in(context.input(0), p.batch.tokens, "query");
    require((p.query.row_step | p.query.group_step) % 8 == 0,
            "rows and heads must be a multiple of 8 elements apart");
    if (weights_) p.weights = weights_->in(context.input(kWeights), p.batch.tokens, "weights");
    p.query_norm = input_data(context, kNorm, "norm", {query_.size});
    p.selection.indices = context.output(0, {p.batch.tokens, p.selection.width}).as<int32_t>();
    p.selection.counts = context.output(1, {p.batch.tokens}).as<int32_t>();
    if (idle_) return;
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, scratch_of(context), context.stream());
  }

  static Value infer(const Node& node) {
    return rows_of(node, DType::i32, read_selection(node).selection.width);
  }

 private:
  static problems::SelectEntries read_selection(const Node& node) {
    const int ratio = ranged_attribute(node, "ratio", 0, 1, problems::kPageTokens);
    require(problems::kPageTokens % ratio == 0, "ratio must divide ", problems::kPageTokens, ", got ", ratio);
    problems::SelectEntries p{.kept = ranged_attribute(node, "kept", 0, 1, problems::kMaxKeptEntries),
                              .lists_tokens = flag(node, "lists_tokens")};
    p.selection.width = p.lists_tokens ? (p.kept + 1) * ratio - 1 : p.kept;
    return p;
  }

  Columns query_;
  std::optional<Columns> weights_;
  bool idle_;
  problems::SelectEntries fixed_;  // what the attributes settle
};

}  // namespace

void add_entry_operators(std::vector<Operator>& list) {
  list.push_back(ragged_operator<Compress>(
      "Compress", {false, false, false, false, false, true, true, false, false, true, true}, infer_counts));
  list.push_back(ragged_operator<SelectEntries>("SelectEntries",
                                                {false, false, false, false, false, true, true, false, true},
                                                SelectEntries::infer, {infer_counts}));
}

}  // namespace spillway::ops
