// com.microsoft's DynamicSparseAttention and SparsePagedAttention.
#include "cuda/attention/sparse/attention.h"

#include <algorithm>
#include <cmath>

#include "cuda/attention/staging.h"
#include "ops/attention/contract.h"
#include "ops/attention/sparse/list.h"
#include "ops/recurrent/contract.h"

namespace spillway::ops {
namespace {

constexpr int kMaxSelected = 1 << 24, kMaxHeads = 1 << 12;

// Where the two operators have the inputs that they share. Each of the others follows its partner.
struct Inputs {
  int key_cache, indices, auxiliary_key, cos, query_norm, sink, key_scale;
};

class SparseAttention : public Kernel {
 protected:
  enum Input { kQuery, kKey, kValue };

  SparseAttention(const Node& node, const Inputs& inputs) : at_(inputs), rotary_(flag(node, "do_rotary")) {
    require_pairs(node, {kKey, at_.key_cache, at_.cos, at_.query_norm, at_.key_scale});
    require(!rotary_ || node.input(at_.cos), "do_rotary needs cos_cache and sin_cache");
    cuda::Attention& p = fixed_.dense = read_attention(node);
    limited(p.heads, 1, kMaxHeads, "num_heads");
    read_preparation(node, p);
    p.scoring.causal = flag(node, "is_causal", true);
    p.scoring.has_sink = node.input(at_.sink) || flag(node, "smooth_softmax");
    read_selection(node);
    read_types(node);
    if (const int64_t pairs = declared(node, at_.cos, 1); rotary_ && pairs >= 0) check_pairs(pairs);
  }

  // Once the quantization is known.
  void check_declared_size(const Node& node) const {
    const cuda::Attention& p = fixed_.dense;
    const std::optional<Shape>& query = node.input(kQuery).shape;
    if (query && !query->empty() && query->back() >= 0)
      check_head_size(query->back() / (p.heads + (node.input(kKey) ? 0 : 2 * p.kv_heads)), p);
    if (const int64_t size = declared(node, at_.key_cache, 3); size >= 0) check_head_size(size, p);
  }

  // All but the lengths, the cache and the auxiliary keys. `outer` are the query's leading axes.
  void bind_tokens(Context& context, cuda::SparseAttention& s, const Shape& outer) const {
    cuda::Attention& p = s.dense;
    const int64_t tokens =
        limited(outer.elements(), 0, cuda::kMaxAttentionLength / p.heads, "the number of tokens");
    bind_new_tokens(context, p, outer);
    bind_norms(context, p, at_.query_norm);
    bind_scales(context, p, at_.key_scale);
    if (rotary_) bind_rotary(context, p, at_.cos);
    p.scoring.sink = data_of(context.input(at_.sink), "head_sink", {p.heads});
    if (p.scoring.scale == 0) p.scoring.scale = 1 / std::sqrt(static_cast<float>(p.head_size));
    p.fault = context.fault();

    const Tensor indices = context.input(at_.indices);
    require(indices.shape.rank() == 2 && indices.shape[0] == tokens, "selected_indices must be [", tokens,
            ", width], got ", indices.shape);
    s.indices = indices.as<int32_t>();
    s.width = limited(indices.shape[1], 0, kMaxSelected, "the width of selected_indices");
    s.counts = input_data<int32_t>(context, at_.indices + 1, "selected_counts", {tokens});
  }

  // The keys have the heads of the cache or one for all, on `head_axis`, 1 or 2. The other is their length.
  void bind_auxiliary(Context& context, cuda::SparseAttention& s, int head_axis) const {
    if (!s.selects_auxiliary) return;
    const cuda::Attention& p = s.dense;
    const Tensor keys = context.input(at_.auxiliary_key), values = context.input(at_.auxiliary_key + 1);
    const Shape& shape = keys.shape;
    require(shape.rank() == 4 && shape[0] == p.batch && shape[3] == p.head_size &&
                (shape[head_axis] == 1 || shape[head_axis] == p.kv_heads),
            "auxiliary_key must have a batch of ", p.batch, " and, on axis ", head_axis, ", 1 or ",
            p.kv_heads, " heads of ", p.head_size, "; got ", shape);
    const auto stride = [&](int axis) { return shape[axis] == 1 ? 0 : shape.product(axis + 1, 4); };
    s.auxiliary = {
        keys.data,
        values ? data_of(values, "auxiliary_value", shape) : keys.data,
        {stride(0), stride(head_axis), stride(3 - head_axis)},
        limited(shape[3 - head_axis], 0, cuda::kMaxAttentionLength, "the number of auxiliary keys")};
  }

  static void attend(Context& context, const cuda::SparseAttention& s) {
    if (s.dense.tokens > 0) cuda::attend(s, context.scratch(cuda::workspace_bytes(s)), context.stream());
  }

  cuda::SparseAttention fixed_{};  // what the attributes and types settle

 private:
  void read_selection(const Node& node) {
    fixed_.local = choice(node, "attention_mode", {"selected_only", "local_plus_selected"});
    fixed_.selects_auxiliary = choice(node, "selected_kv_source", {"main", "auxiliary"});
    require(fixed_.local || node.int_attribute("local_window_size").value_or(-1) == -1,
            "local_window_size needs the attention_mode local_plus_selected");
    const bool keys = bool(node.input(at_.auxiliary_key)), values = bool(node.input(at_.auxiliary_key + 1));
    const bool shared = flag(node, "auxiliary_kv_shared");
    require(fixed_.selects_auxiliary || !(keys || values || shared),
            "auxiliary_key, auxiliary_value and auxiliary_kv_shared need the selected_kv_source auxiliary");
    require(
        !fixed_.selects_auxiliary || (keys && (values || shared)),
        "the selected_kv_source auxiliary needs auxiliary_key, and auxiliary_value or auxiliary_kv_shared");
  }

  void read_types(const Node& node) {
    const auto first_type = [](const Value& value, DType otherwise) {
      return value ? value.type : otherwise;
    };
    const DType query = node.input(kQuery).type;
    fixed_.table_type = node.output(0).type;
    fixed_.value_type = first_type(node.input(kValue), query);
    const DType unstated = node.input(at_.key_scale) ? DType::i8 : query;
    fixed_.cache_type = first_type(node.input(at_.key_cache), first_type(node.output(1), unstated));
    const bool quantized = fixed_.cache_type == DType::i8;
    check_types(node, is_half, {kKey});
    for (const DType type : {fixed_.table_type, fixed_.value_type, quantized ? query : fixed_.cache_type})
      decline_unless(is_half(type), "there is no GPU kernel for ", type);
    decline_unless(quantized || !fixed_.selects_auxiliary || fixed_.cache_type == fixed_.table_type,
                   "auxiliary keys of ", fixed_.table_type, " are not supported beside a cache of ",
                   fixed_.cache_type);
  }

  Inputs at_;
  bool rotary_;
};

class DynamicSparseAttention : public SparseAttention {
 public:
  enum Input {
    kPastKey = 3,
    kPastValue,
    kLast = 9,
    kTotal,
    kPositions = 13,
    kCommitted = 17,
    kKeyScale,
    kInputs = 20
  };

  explicit DynamicSparseAttention(const Node& node)
      : SparseAttention(node, {.key_cache = kPastKey,
                               .indices = 7,
                               .auxiliary_key = 5,
                               .cos = 11,
                               .query_norm = 14,
                               .sink = 16,
                               .key_scale = kKeyScale}) {
    decline_extensions(
        node, kInputs, 4,
        {"attention_mode", "auxiliary_kv_shared", "do_rotary", "is_causal", "kv_num_heads",
         "local_window_size", "num_heads", "output_bf16", "qk_norm_epsilon", "rotary_interleaved",
         "rotary_offset", "scale", "selected_kv_source", "smooth_softmax"});
    cuda::Attention& p = fixed_.dense;
    require(p.scoring.causal, "is_causal must be 1");
    require(!flag(node, "output_bf16") || fixed_.table_type == DType::bf16,
            "output_bf16 is set but the output is ", fixed_.table_type);
    const bool quantized = fixed_.cache_type == DType::i8;
    require(bool(node.input(kKeyScale)) == quantized,
            "key_scale and value_scale are for a cache of int8, which needs them; this one is ",
            fixed_.cache_type);
    if (quantized) p.quantization = {cuda::CacheType::int8, 8, {.by_channel = true}, {.by_channel = true}};
    check_declared_size(node);
    fixed_.validates = true;
  }

  void run(Context& context) override {
    cuda::SparseAttention s = fixed_;
    cuda::Attention& p = s.dense;
    const Shape shape = context.input(kQuery).shape;
    require(shape.rank() == 3, "query must be [batch, tokens, width], got ", shape);
    p.batch = limited(shape[0], 1, cuda::kMaxAttentionBatch, "the batch size");
    p.tokens = limited(shape[1], 1, cuda::kMaxAttentionLength, "the number of tokens");
    bind_tokens(context, s, {p.batch, p.tokens});
    bind_auxiliary(context, s, 1);
    p.rotary.positions = input_data<int64_t>(context, kPositions, "position_ids", {p.batch, p.tokens});
    p.rotary.stride = p.tokens;
    p.lengths.last = input_data<int32_t>(context, kLast, "seqlens_k", {p.batch});
    if (const Tensor committed = context.input(kCommitted)) {
      const int64_t count = committed.shape.elements();
      require(count == 1 || count == p.batch, "committed_length must have 1 or ", p.batch, " entries, got ",
              committed.shape);
      s.committed = committed.as<int32_t>(), s.committed_stride = count > 1;
    }
    s.status = context.output(3, {1}).as<int32_t>();
    bind_cache(context, s);
    attend(context, s);
  }

 private:
  // total_sequence_length only sizes `present`: a captured graph would keep its value.
  static void bind_cache(Context& context, cuda::SparseAttention& s) {
    cuda::Attention& p = s.dense;
    const Tensor total = context.input(kTotal), past = context.input(kPastKey);
    require(total.shape.elements() == 1, "total_sequence_length must be one number, got ", total.shape);
    require(!past || past.shape.rank() == 4, "past_key must have 4 dimensions, got ", past.shape);
    const int held =
        limited(past ? past.shape[2] : 0, 0, cuda::kMaxAttentionLength - p.tokens, "the cache's length");
    const int capacity =
        std::max(held, limited(*total.as<int32_t>(), 1, cuda::kMaxAttentionLength, "total_sequence_length"));
    p.past = {.capacity = held, .strides = cuda::Strides::by_head(p.kv_heads, held, p.head_size)};
    p.present = {.capacity = capacity, .strides = cuda::Strides::by_head(p.kv_heads, capacity, p.head_size)};

    const Shape shape{p.batch, p.kv_heads, capacity, p.head_size};
    cuda::HeadCopy copies[2] = {};
    for (const int i : {0, 1}) {
      void* const from = input_data(context, kPastKey + i, i ? "past_value" : "past_key",
                                    {p.batch, p.kv_heads, held, p.head_size});
      const Tensor output = context.output(1 + i, shape);
      void* const to = output ? output.data : context.scratch(shape.elements() * size_of(s.cache_type));
      (i ? p.present.values : p.present.keys) = to;
      require(from != to || capacity == held, "total_sequence_length is ", capacity,
              " but the shared cache holds ", held);
      if (from != to)
        copies[i] = {from, to, p.past.strides, p.present.strides, nullptr, p.kv_heads, held, capacity - held};
    }
    cuda::copy_heads(copies, p.type, p.quantization.bits, p.batch, p.head_size, context.stream());
  }
};

class SparsePagedAttention : public SparseAttention {
 public:
  enum Input {
    kKeyCache = 3,
    kValueCache,
    kStarts,
    kPasts,
    kTable,
    kSlots,
    kAuxiliaryLengths = 13,
    kKeyScale = 19,
    kBounds = 21,
    kInputs
  };

  explicit SparsePagedAttention(const Node& node)
      : SparseAttention(node, {.key_cache = kKeyCache,
                               .indices = 9,
                               .auxiliary_key = 11,
                               .cos = 14,
                               .query_norm = 17,
                               .sink = 16,
                               .key_scale = kKeyScale}) {
    decline_extensions(
        node, kInputs, 3,
        {"attention_mode", "auxiliary_cache_layout", "auxiliary_kv_shared", "do_rotary", "is_causal",
         "k_quant_type", "kv_num_heads", "local_window_size", "num_heads", "qk_norm_epsilon",
         "rotary_interleaved", "rotary_offset", "scale", "selected_kv_source", "softcap", "v_quant_type"});
    choice(node, "auxiliary_cache_layout", {"contiguous"});
    require(bool(node.input(kAuxiliaryLengths)) == fixed_.selects_auxiliary,
            "auxiliary_lengths is for the selected_kv_source auxiliary, which needs it");
    fixed_.dense.quantization = read_quantization(node, fixed_.cache_type, false, kKeyScale);
    check_declared_size(node);
  }

  // attention_metadata is not needed: the launch depends on shapes alone.
  void run(Context& context) override {
    cuda::SparseAttention s = fixed_;
    cuda::Attention& p = s.dense;
    const Tensor query = context.input(kQuery), pasts = context.input(kPasts);
    require(query.shape.rank() == 2, "query must be [tokens, width], got ", query.shape);
    require(pasts.shape.rank() == 1, "past_seqlens must be [batch], got ", pasts.shape);
    p.batch = limited(pasts.shape[0], query.shape[0] > 0, cuda::kMaxAttentionBatch, "the batch size");
    p.tokens = limited(query.shape[0], 0, cuda::kMaxAttentionLength, "the number of tokens");
    p.lengths.starts = input_data<int32_t>(context, kStarts, "cumulative_sequence_length", {p.batch + 1});
    p.lengths.pasts = pasts.as<int32_t>();
    bind_tokens(context, s, {p.tokens});
    bind_pages(context, p, kKeyCache, kTable, kSlots);
    bind_auxiliary(context, s, 2);
    s.auxiliary.lengths = input_data<int32_t>(context, kAuxiliaryLengths, "auxiliary_lengths", {p.batch});
    attend(context, s);
    return_pages(context, kKeyCache);
  }
};

}  // namespace

void add_sparse_attention_operators(std::vector<Operator>& list) {
  using Paged = SparsePagedAttention;
  list.push_back(with_kernel<DynamicSparseAttention>({.domain = "com.microsoft",
                                                      .name = "DynamicSparseAttention",
                                                      .host_inputs = {DynamicSparseAttention::kTotal}}));
  list.push_back(with_kernel<Paged>({.domain = "com.microsoft",
                                     .name = "SparsePagedAttention",
                                     .host_inputs = {Paged::kBounds},
                                     .aliases = {{Paged::kKeyCache, 1}, {Paged::kValueCache, 2}}}));
  add_indexer_operators(list);
}

}  // namespace spillway::ops
