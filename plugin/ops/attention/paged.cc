// com.microsoft's PagedAttention.
#include "ops/attention/contract.h"

namespace spillway::ops {
namespace {

enum Input {
  kQuery,
  kKey,
  kValue,
  kKeyCache,
  kValueCache,
  kStarts,
  kPasts,
  kTable,
  kCos,
  kSin,
  kSlots,
  kSink,
  kQueryNorm,
  kKeyNorm,
  kKeyScale,
  kValueScale,
  kBounds,
  kInputs
};

// Whether the cache holds int4.
bool holds_int4(const Node& node) {
  const std::string keys = node.string_attribute("k_cache_dtype").value_or(""),
                    values = node.string_attribute("v_cache_dtype").value_or("");
  const DType type = node.input(kKeyCache).type;
  for (const std::string& name : {keys, values}) {
    decline_unless(name != "float4e2m1", "a cache of float4e2m1 is not supported");
    require(type == DType::u8 ? name == "int4" : name.empty() || name == describe(type).name, "a cache of ",
            type, " cannot hold '", name, "'");
  }
  return type == DType::u8;
}

class PagedAttention : public Kernel {
 public:
  explicit PagedAttention(const Node& node) : rotary_(flag(node, "do_rotary")) {
    decline_extensions(
        node, kInputs, 3,
        {"do_rotary", "is_causal", "k_cache_dtype", "k_quant_type", "kv_cache_layout", "kv_num_heads",
         "local_window_size", "num_heads", "qk_norm_epsilon", "rotary_interleaved", "rotary_offset", "scale",
         "softcap", "v_cache_dtype", "v_head_size", "v_quant_type"});
    decline_unless(node.string_attribute("kv_cache_layout").value_or("SEPARATE") == "SEPARATE" &&
                       node.int_attribute("v_head_size").value_or(0) == 0,
                   "only the SEPARATE kv_cache_layout is supported");
    check_types(node, is_half, {kKey, kValue, kCos, kSin, kSink, kQueryNorm, kKeyNorm});
    require_pairs(node, {kKey, kKeyCache, kCos, kQueryNorm});
    require(!rotary_ || node.input(kCos), "do_rotary needs cos_cache and sin_cache");
    fixed_ = read_attention(node);
    read_preparation(node, fixed_);
    fixed_.scoring.causal = flag(node, "is_causal", true);
    fixed_.scoring.has_sink = bool(node.input(kSink));
    const bool int4 = holds_int4(node);
    fixed_.quantization = read_quantization(node, node.input(kKeyCache).type, int4, kKeyScale);
    if (const int64_t size = declared(node, kKeyCache, 3); size >= 0)
      check_head_size(int4 ? 2 * size : size, fixed_);
    if (const int64_t pairs = declared(node, kCos, 1); rotary_ && pairs >= 0) check_pairs(pairs);
  }

  // attention_metadata is not needed: the launch depends on shapes alone.
  void run(Context& context) override {
    cuda::Attention p = fixed_;
    const Tensor query = context.input(kQuery), pasts = context.input(kPasts);
    require(query.shape.rank() == 2, "query must be [tokens, width], got ", query.shape);
    require(pasts.shape.rank() == 1, "past_seqlens must be [batch], got ", pasts.shape);
    p.batch = limited(pasts.shape[0], query.shape[0] > 0, cuda::kMaxAttentionBatch, "the batch size");
    p.tokens = limited(query.shape[0], 0, cuda::kMaxAttentionLength / p.heads, "the number of tokens");
    p.lengths.starts =
        static_cast<int32_t*>(data_of(context.input(kStarts), "cumulative_sequence_length", {p.batch + 1}));
    p.lengths.pasts = pasts.as<int32_t>();
    bind_new_tokens(context, p, {p.tokens});
    bind_norms(context, p, kQueryNorm);
    bind_pages(context, p, kKeyCache, kTable, kSlots);
    bind_scales(context, p, kKeyScale);
    if (rotary_) bind_rotary(context, p, kCos);
    p.scoring.sink = data_of(context.input(kSink), "head_sink", {p.heads});
    run_attention(p, context);
    return_pages(context, kKeyCache);
  }

 private:
  bool rotary_;
  cuda::Attention fixed_;
};

}  // namespace

Operator paged_attention() {
  return with_kernel<PagedAttention>({.domain = "com.microsoft",
                                      .name = "PagedAttention",
                                      .host_inputs = {kBounds},
                                      .aliases = {{kKeyCache, 1}, {kValueCache, 2}}});
}

}  // namespace spillway::ops
