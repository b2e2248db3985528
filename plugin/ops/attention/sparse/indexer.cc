// com.microsoft's SparseAttentionIndexer, PackedSparseAttentionIndexer and PackedSparseAttentionIndexerMerge.
#include <cmath>

#include "cuda/attention/sparse/merge.h"
#include "ops/attention/contract.h"
#include "ops/attention/sparse/list.h"
#include "ops/recurrent/contract.h"

namespace spillway::ops {
namespace {

constexpr int kMaxWidth = 1 << 30;

void copy_unless_shared(Context& context, const Tensor& to, const Tensor& from) {
  if (to.data != from.data) cuda::copy(to.data, from.data, from.bytes(), context.stream());
}

// What the two indexers share.
class Indexer : public Kernel {
 protected:
  enum Input { kQuery, kKey, kQueryNorm, kKeyNorm, kCos, kSin, kGate = 8, kBias, kHeadWeights, kPositions };

  explicit Indexer(const Node& node)
      : scale_(node.float_attribute("scale")), weight_scale_(node.float_attribute("head_weight_scale")) {
    check_types(node, is_float);
    fixed_.type = node.input(kQuery).type;
    fixed_.gated = choice(node, "policy_mode", {"qsa", "csa"});
    fixed_.ratio = ranged_attribute(node, "compress_ratio", 0, 1, cuda::kMaxCompressRatio);
    fixed_.epsilon = node.float_attribute("epsilon").value_or(1e-6f);
    require(std::isfinite(fixed_.epsilon) && fixed_.epsilon >= 0,
            "epsilon must be finite and not negative, got ", fixed_.epsilon);
    require(std::isfinite(scale_.value_or(1) * weight_scale_.value_or(1)),
            "scale and head_weight_scale must be finite");
    read_budget(node);
    require(!fixed_.gated || node.input(kKey), "the policy_mode csa needs a key");
    for (const auto& [input, name] : {std::pair{kGate, "gate"},
                                      {kBias, "position_bias"},
                                      {kHeadWeights, "head_weights"},
                                      {kPositions, "position_ids"}})
      require_if_gated(node.input(input), name);
    if (const int64_t size = declared(node, kQueryNorm, 0); size >= 0) check_size(size);
  }

  void require_if_gated(const Value& value, const char* name) const {
    require(bool(value) == fixed_.gated, name, fixed_.gated ? " is required for" : " is only for",
            " the policy_mode csa");
  }

  // The leading axes of the queries, and of the keys. These differ only where a selection is reused.
  void bind_tokens(Context& context, cuda::Indexer& p, const Shape& queries, const Shape& keys) const {
    const Tensor query = context.input(kQuery), key = context.input(kKey), norm = context.input(kQueryNorm);
    require(norm.shape.rank() == 1, "query_norm_weight must be [head size], got ", norm.shape);
    p.head_size = check_size(norm.shape[0]);
    const int64_t width = query.shape.back();
    require(width % p.head_size == 0, "the query's width must be a multiple of ", p.head_size, ", got ",
            query.shape);
    p.heads = limited(width / p.head_size - !key, 1, cuda::kMaxIndexHeads, "the number of heads");
    p.scale = scale_.value_or(1 / std::sqrt(float(p.head_size))) *
              (p.gated ? weight_scale_.value_or(1 / std::sqrt(float(p.heads))) : 1);

    const auto with = [](Shape shape, int64_t last) { return shape.push_back(last), shape; };
    p.query = query.data, p.query_stride = width;
    p.key_stride = key ? key_width(p) : width;
    p.key = key ? data_of(key, "key", with(keys, key_width(p)))
                : query.as<uint8_t>() + (width - p.head_size) * size_of(p.type);
    p.gate = input_data(context, kGate, "gate", with(keys, key_width(p)));
    p.query_norm = norm.data;
    p.key_norm = input_data(context, kKeyNorm, "key_norm_weight", norm.shape);
    p.bias = input_data(context, kBias, "position_bias", {p.ratio, key_width(p)});
    p.head_weights = input_data(context, kHeadWeights, "head_weights", with(queries, p.heads));
    p.positions = input_data<int64_t>(context, kPositions, "position_ids", keys);
    p.fault = context.fault();
    bind_tables(context, p);
  }

  static int key_width(const cuda::Indexer& p) { return p.head_size << p.gated; }

  static void select(Context& context, const cuda::Indexer& p) {
    if (p.batch > 0) cuda::select(p, context.scratch(cuda::workspace_bytes(p)), context.stream());
  }

  cuda::Indexer fixed_{};  // what the attributes settle

 private:
  void read_budget(const Node& node) {
    const char *own = fixed_.gated ? "index_topk" : "token_budget",
               *other = fixed_.gated ? "token_budget" : "index_topk";
    require(!node.int_attribute(other), other, " is for the other policy_mode");
    require(fixed_.gated || !weight_scale_, "head_weight_scale is only for the policy_mode csa");
    const int budget = ranged_attribute(node, own, 0, 1, kMaxWidth), each = fixed_.gated ? 1 : fixed_.ratio;
    require(budget % each == 0, "token_budget (", budget, ") must be a multiple of compress_ratio (", each,
            ")");
    fixed_.kept = budget / each, fixed_.width = budget + each - 1;
    decline_unless(fixed_.kept <= cuda::kMaxKeptEntries, "a query can keep up to ", cuda::kMaxKeptEntries,
                   " entries, not ", fixed_.kept);
  }

  static int check_size(int64_t size) {
    decline_unless(size > 0 && size % 8 == 0 && size <= cuda::kMaxIndexHeadSize,
                   "the head size must be a multiple of 8 up to ", cuda::kMaxIndexHeadSize, ", got ", size);
    return static_cast<int>(size);
  }

  static void bind_tables(Context& context, cuda::Indexer& p) {
    const Tensor cos = context.input(kCos);
    const Shape& shape = cos.shape;
    require(shape.rank() == 2 || (shape.rank() == 3 && shape[0] == p.batch),
            "cos_cache must be [positions, width] or [", p.batch, ", positions, width], got ", shape);
    const int64_t length = shape.end()[-2];
    const int width = limited(shape.back(), 1, p.head_size >> p.gated, "the width of cos_cache");
    require(length > 0 && (p.gated || width % 2 == 0),
            "cos_cache must have rows, and for qsa an even width; got ", shape);
    p.rotary = {cos.data, input_data(context, kSin, "sin_cache", shape), length,
                shape.rank() == 3 ? length * width : 0, width};
  }

  std::optional<float> scale_, weight_scale_;
};

// past_sequence_length is read on the device, so that one captured graph serves every length.
class DenseIndexer : public Indexer {
  enum Input { kMask = 6, kPastKey, kHeld = 12, kPastBuffer, kInputs };

 public:
  explicit DenseIndexer(const Node& node) : Indexer(node) {
    decline_extensions(node, kInputs, 3,
                       {"compress_ratio", "epsilon", "head_weight_scale", "index_topk", "policy_mode",
                        "scale", "token_budget"});
    require_if_gated(node.input(kPastBuffer), "past_proj_buffer");
    require_if_gated(node.output(2), "present_proj_buffer");
    require(!fixed_.gated || !node.input(kMask), "mask is only for the policy_mode qsa");
    fixed_.pools_all = !fixed_.gated;
    fixed_.entry_type = fixed_.gated ? fixed_.type : DType::f32;
  }

  void run(Context& context) override {
    cuda::Indexer p = fixed_;
    const Shape shape = context.input(kQuery).shape;
    require(shape.rank() == 3, "query must be [batch, tokens, width], got ", shape);
    const cuda::Sequences all = equal_sequences(shape[0], shape[1]);
    p.batch = all.count, p.tokens = all.tokens;
    bind_tokens(context, p, {p.batch, all.length}, {p.batch, all.length});
    p.indices = context.output(0, {p.batch, all.length, p.width}).as<int32_t>();
    if (p.gated) {
      const Tensor entries = bind_cache(context, p, bind_buffer(context, p, all.length));
      p.entries = entries.data, p.capacity = entries.shape[1];
    } else {
      const Tensor keys = bind_cache(context, p, all.length);
      const int rows = keys.shape[1];
      p.pending = {.past_keys = keys.data, .keys = keys.data, .past_rows = rows, .rows = rows};
      p.capacity = rows / p.ratio;
      bind_mask(context.input(kMask), p, all.length);
    }
    select(context, p);
  }

 private:
  // Gives present_key, with the past in it and room for `added` rows.
  static Tensor bind_cache(Context& context, cuda::Indexer& p, int added) {
    const Tensor past = context.input(kPastKey), held = context.input(kHeld);
    require(past.shape.rank() == 3, "past_key must have 3 dimensions, got ", past.shape);
    require(!held || held.shape.elements() == 1, "past_sequence_length must be one number, got ", held.shape);
    p.held = limited(past.shape[1], held ? added : 0, cuda::kMaxEntries - added, "the length of past_key");
    p.held_on_device = held.as<int32_t>();
    data_of(past, "past_key", {p.batch, p.held, p.head_size});
    const Tensor present = context.output(1, {p.batch, p.held + (held ? 0 : added), p.head_size});
    if (past.bytes() > 0 && present.data != past.data)
      cuda::copy_rows(present.data, present.bytes() / p.batch, past.data, past.bytes() / p.batch,
                      past.bytes() / p.batch, p.batch, context.stream());
    return present;
  }

  // Returns the number of new entries.
  static int bind_buffer(Context& context, cuda::Indexer& p, int tokens) {
    const Tensor past = context.input(kPastBuffer);
    require(past.shape.rank() == 4, "past_proj_buffer must have 4 dimensions, got ", past.shape);
    const int past_rows = limited(past.shape[2], 0, 2 * p.ratio - 1, "the length of past_proj_buffer");
    data_of(past, "past_proj_buffer", {2, p.batch, past_rows, key_width(p)});
    const int open = past_rows % p.ratio + tokens;
    const int rows = open < p.ratio ? past_rows + tokens : p.ratio + open % p.ratio;
    const Tensor present = context.output(2, {2, p.batch, rows, key_width(p)});
    const auto gates = [](const Tensor& both) { return both.as<uint8_t>() + both.bytes() / 2; };
    p.pending = {past.data, gates(past), present.data, gates(present), past_rows, rows};
    return open / p.ratio;
  }

  // Beside past_sequence_length it may be wider than the tokens so far.
  static void bind_mask(const Tensor& mask, cuda::Indexer& p, int tokens) {
    if (!mask) return;
    const int least = p.held_on_device ? tokens : p.pending.rows,
              most = p.held_on_device ? cuda::kMaxEntries : least;
    require(mask.shape.rank() == 2 && mask.shape[0] == p.batch, "mask must be [", p.batch,
            ", all tokens], got ", mask.shape);
    p.mask = mask.as<int64_t>(), p.mask_width = limited(mask.shape[1], least, most, "the width of mask");
  }
};

class PackedIndexer : public Indexer {
  enum Output {
    kIndices,
    kCounts,
    kEntries,
    kKeys,
    kGates,
    kLengths,
    kCapture,
    kTokenStatus,
    kStatus,
    kOutputs
  };

 public:
  enum Input {
    kStarts = 6,
    kPasts,
    kPastEntries = 12,
    kPastKeys,
    kPastGates,
    kPastLengths,
    kCaptureCounts,
    kCaptureActive,
    kMode,
    kMergedIndices,
    kMergedCounts,
    kMergedStatus,
    kInputs
  };

  explicit PackedIndexer(const Node& node) : Indexer(node) {
    decline_extensions(node, kInputs, kOutputs,
                       {"compress_ratio", "epsilon", "head_weight_scale", "index_topk",
                        "indexshare_state_policy", "max_output_entries", "policy_mode", "scale",
                        "state_capacity", "state_update_capacity", "token_budget"});
    require_if_gated(node.input(kPastGates), "past_gate_buffer");
    require_if_gated(node.output(kGates), "present_gate_buffer");
    fixed_.capacity =
        ranged_attribute(node, "state_capacity", 0, 1, std::min(cuda::kMaxEntries, kMaxWidth / fixed_.ratio));
    fixed_.entry_type = node.input(kPastEntries).type;
    decline_unless(is_float(fixed_.entry_type), "there is no GPU kernel for ", fixed_.entry_type);

    const int slots = fixed_.capture.slots =
        ranged_attribute(node, "state_update_capacity", 0, 0, cuda::kMaxSpeculation);
    require(!fixed_.gated || !(slots > 0 || node.input(kCaptureCounts) || node.input(kCaptureActive) ||
                               node.output(kCapture)),
            "state_update and its inputs are only for the policy_mode qsa");
    require(slots == 0 || node.input(kCaptureCounts),
            "state_update_capacity needs state_update_capture_count");
    read_sharing(node);
  }

  void run(Context& context) override {
    cuda::Indexer p = fixed_;
    const Shape query = context.input(kQuery).shape;
    const Tensor starts = context.input(kStarts);
    require(query.rank() == 2, "query must be [tokens, width], got ", query);
    const bool reuses = bind_reuse(context, p);
    require(!reuses || query[0] == 0, "a step that reuses a selection takes no queries, got ", query);
    const cuda::Sequences all = ragged_sequences(context, starts, reuses ? p.tokens : query[0]);
    p.batch = all.count, p.tokens = all.tokens, p.starts = all.starts;
    p.pasts = input_data<int32_t>(context, kPasts, "past_sequence_lengths", {p.batch});
    bind_tokens(context, p, {query[0]}, {p.reuse.holds ? 0 : p.tokens});
    p.indices = context.output(kIndices, {p.tokens, p.width}).as<int32_t>();
    p.counts = context.output(kCounts, {p.tokens}).as<int32_t>();
    p.token_status = context.output(kTokenStatus, {p.tokens}).as<int32_t>();
    bind_state(context, p);
    select(context, p);
  }

 private:
  void read_sharing(const Node& node) {
    const bool shares = bool(node.input(kMode));
    for (const bool given :
         {bool(node.input(kMergedIndices)), bool(node.input(kMergedCounts)), bool(node.input(kMergedStatus)),
          node.int_attribute("max_output_entries").value_or(0) != 0})
      require(given == shares,
              "indexshare_mode, the three merged inputs and max_output_entries come together");
    require(!shares || node.output(kTokenStatus), "indexshare_mode needs the output indexshare_status");
    if (shares) fixed_.width = ranged_attribute(node, "max_output_entries", 0, fixed_.width, kMaxWidth);
    enum { kDefault, kHold, kAdvance };
    const int policy = choice(node, "indexshare_state_policy", {"default", "hold", "advance"});
    require(fixed_.gated || policy != kAdvance,
            "the indexshare_state_policy advance needs the policy_mode csa");
    holds_ = !fixed_.gated || policy == kHold;
  }

  // Sets the number of tokens, if this step reuses a selection.
  bool bind_reuse(Context& context, cuda::Indexer& p) const {
    const Tensor indices = context.input(kMergedIndices);
    if (!indices) return false;
    const int32_t mode = *input_data<int32_t>(context, kMode, "indexshare_mode", {1});
    require(indices.shape.rank() == 2, "merged_indices must have 2 dimensions, got ", indices.shape);
    if (limited(mode, 0, 1, "indexshare_mode") == 0) return false;
    p.tokens = limited(indices.shape[0], 1, cuda::kMaxSequenceTokens, "the number of merged selections");
    p.reuse = {input_data<int32_t>(context, kMergedIndices, "merged_indices", {p.tokens, p.width}),
               input_data<int32_t>(context, kMergedCounts, "merged_counts", {p.tokens}),
               input_data<int32_t>(context, kMergedStatus, "merged_status", {p.tokens}), holds_};
    return true;
  }

  static void bind_state(Context& context, cuda::Indexer& p) {
    // The kernels write all of an output but the entries, unless the state is held.
    const auto bind = [&](int input, int output, const char* name, const Shape& shape) {
      const Tensor past = context.input(input), present = context.output(output, shape);
      data_of(past, name, shape);
      if (p.reuse.holds || output == kEntries) copy_unless_shared(context, present, past);
      return std::pair{past.data, present.data};
    };
    const int rows = 2 * p.ratio - 1;
    const Shape buffer{p.batch, rows, key_width(p)};
    const auto keys = bind(kPastKeys, kKeys, "past_kv_buffer", buffer),
               gates = bind(kPastGates, kGates, "past_gate_buffer", buffer);
    const auto lengths = bind(kPastLengths, kLengths, "past_state_lengths", {p.batch, 2});
    p.entries = bind(kPastEntries, kEntries, "past_key_state", {p.batch, p.capacity, p.head_size}).second;
    p.pending = {keys.first, gates.first, keys.second, gates.second, rows, rows};
    p.past_lengths = static_cast<int32_t*>(lengths.first), p.lengths = static_cast<int32_t*>(lengths.second);

    const Tensor capture = context.output(kCapture, {p.batch, p.capture.slots, p.head_size});
    const Tensor status = context.output(kStatus, {p.batch});
    p.capture.output = p.capture.slots > 0 ? capture.data : nullptr;
    p.capture.counts = input_data<int32_t>(context, kCaptureCounts, "state_update_capture_count", {p.batch});
    p.capture.active = input_data<int32_t>(context, kCaptureActive, "state_update_active", {1});
    p.status = status.as<int32_t>();
    if (!p.reuse.holds) return;
    for (const Tensor& unused : {capture, status}) cuda::clear(unused.data, unused.bytes(), context.stream());
  }

  bool holds_;  // its state, in a step that reuses a selection
};

class IndexerMerge : public Kernel {
  enum Input { kBase, kBaseCounts, kBaseRows, kBegins, kEnds, kAdded, kAddedCounts, kInputs };

 public:
  explicit IndexerMerge(const Node& node)
      : width_(ranged_attribute(node, "max_output_entries", 0, 1, kMaxWidth)) {
    decline_extensions(node, kInputs, 3, {"max_output_entries", "policy_mode"});
    const bool lists = choice(node, "policy_mode", {"append_range", "append_indices"});
    require_pairs(node, {kBegins, kAdded});
    require(bool(node.input(kAdded)) == lists && bool(node.input(kBegins)) != lists,
            "append_range takes only range_starts and range_ends, and append_indices only additional_indices "
            "and additional_counts");
  }

  void run(Context& context) override {
    const Tensor rows = context.input(kBaseRows);
    require(rows.shape.rank() == 1, "base_row_indices must have 1 dimension, got ", rows.shape);
    const int count = limited(rows.shape[0], 0, kMaxWidth, "the number of rows");
    const cuda::Merge p{.base = selections(context, kBase, "base_indices", "base_counts"),
                        .added = context.input(kAdded)
                                     ? selections(context, kAdded, "additional_indices", "additional_counts")
                                     : cuda::Selections{.rows = count},
                        .base_rows = rows.as<int32_t>(),
                        .begins = input_data<int32_t>(context, kBegins, "range_starts", {count}),
                        .ends = input_data<int32_t>(context, kEnds, "range_ends", {count}),
                        .indices = context.output(0, {count, width_}).as<int32_t>(),
                        .counts = context.output(1, {count}).as<int32_t>(),
                        .status = context.output(2, {count}).as<int32_t>(),
                        .width = width_};
    require(p.added.rows == count, "additional_indices must have ", count, " rows, got ", p.added.rows);
    const int64_t bytes = cuda::workspace_bytes(p);
    cuda::merge(p, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
  }

 private:
  static cuda::Selections selections(Context& context, int input, const char* name, const char* counts_name) {
    const Tensor indices = context.input(input);
    require(indices.shape.rank() == 2, name, " must have 2 dimensions, got ", indices.shape);
    return {indices.as<int32_t>(), input_data<int32_t>(context, input + 1, counts_name, {indices.shape[0]}),
            limited(indices.shape[0], 0, kMaxWidth, "the number of rows"),
            limited(indices.shape[1], 0, cuda::kMaxMergeWidth, "the width of a selection")};
  }

  int width_;
};

}  // namespace

void add_indexer_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<DenseIndexer>({.domain = "com.microsoft", .name = "SparseAttentionIndexer"}));
  list.push_back(with_kernel<PackedIndexer>({.domain = "com.microsoft",
                                             .name = "PackedSparseAttentionIndexer",
                                             .host_inputs = {PackedIndexer::kMode}}));
  list.push_back(
      with_kernel<IndexerMerge>({.domain = "com.microsoft", .name = "PackedSparseAttentionIndexerMerge"}));
}

}  // namespace spillway::ops
