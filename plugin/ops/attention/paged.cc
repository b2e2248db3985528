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
    check_types(node, is_half, {kKey, kValue, kCos, kSin, kSink, kQueryNorm, kKeyNorm});
    require_pairs(node, {kCos, kQueryNorm});
    require(!rotary_ || node.input(kCos), "do_rotary needs cos_cache and sin_cache");
    fixed_ = read_attention(node);
    read_preparation(node, fixed_);
    fixed_.scoring.causal = flag(node, "is_causal", true);
    fixed_.scoring.has_sink = bool(node.input(kSink));
    choice(node, "kv_cache_layout", {"SEPARATE", "LATENT"}) == 0 ? read_separate(node) : read_latent(node);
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
    p.latent.used ? bind_latent_tokens(context, p) : bind_new_tokens(context, p, {p.tokens});
    bind_norms(context, p, kQueryNorm);
    bind_pages(context, p, kKeyCache, kTable, kSlots);
    bind_scales(context, p, kKeyScale);
    if (rotary_) bind_rotary(context, p, kCos);
    p.scoring.sink = data_of(context.input(kSink), "head_sink", {p.heads});
    run_attention(p, context);
    return_pages(context, kKeyCache);
  }

 private:
  void read_separate(const Node& node) {
    require_pairs(node, {kKey, kKeyCache});
    decline_unless(node.int_attribute("v_head_size").value_or(0) == 0, "v_head_size needs the LATENT layout");
    const bool int4 = holds_int4(node);
    fixed_.quantization = read_quantization(node, node.input(kKeyCache).type, int4, kKeyScale);
    if (const int64_t size = declared(node, kKeyCache, 3); size >= 0)
      check_head_size(int4 ? 2 * size : size, fixed_);
  }

  void read_latent(const Node& node) {
    require(node.input(kKey) && !node.input(kValue) && !node.input(kValueCache) && !node.output(2) &&
                fixed_.kv_heads == 1,
            "the LATENT layout takes one head of keys, and no values");
    decline_unless(node.input(kKeyCache).type == fixed_.type && !node.input(kQueryNorm),
                   "the LATENT layout takes no quantized cache and no QK norm");
    fixed_.quantization = read_quantization(node, fixed_.type, holds_int4(node), kKeyScale);
    fixed_.latent.used = true;
    fixed_.value_size = ranged_attribute(node, "v_head_size", 0, 0, 1 << 16);
    if (const int64_t size = declared(node, kKeyCache, 3); size >= 0) latent_value_size(size);
  }

  int latent_value_size(int64_t key_size) const {
    const int64_t size = fixed_.value_size ? fixed_.value_size : key_size;
    check_latent_sizes(key_size, size);
    require(size == key_size || fixed_.scoring.scale > 0, "a v_head_size unlike the head size needs a scale");
    return static_cast<int>(size);
  }

  void bind_latent_tokens(Context& context, cuda::Attention& p) const {
    const Tensor query = context.input(kQuery);
    p.value_size = latent_value_size(query.shape[1] / p.heads);
    p.head_size = static_cast<int>(query.shape[1] / p.heads);
    const int width = p.heads * p.head_size;
    p.query = {data_of(query, "query", {p.tokens, width}), cuda::Strides::by_token(0, width, p.head_size)};
    p.latent.rotating = {query.as<uint8_t>() + p.rotary.offset * size_of(p.type), p.query.strides};
    p.key = {data_of(context.input(kKey), "key", {p.tokens, p.head_size}),
             cuda::Strides::by_token(0, p.head_size, p.head_size)};
    p.output = context.output(0, {p.tokens, p.heads * p.value_size}).data;
    p.output_strides = cuda::Strides::by_token(0, p.heads * p.value_size, p.value_size);
  }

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
