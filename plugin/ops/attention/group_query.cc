// com.microsoft's GroupQueryAttention.
#include <algorithm>
#include <cmath>

#include "cpu/attention.h"
#include "cuda/attention/scores.h"
#include "ops/attention/contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

enum Input {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLast,
  kTotal,
  kCos,
  kSin,
  kPositions,
  kBias,
  kSink,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kValid,
  kInputs
};
constexpr int kScoresOutput = 3;

class GroupQueryAttention : public Kernel {
 public:
  GroupQueryAttention(const Node& node, Device device)
      : on_cpu_(device == Device::cpu),
        rotary_(flag(node, "do_rotary")),
        sliding_(flag(node, "sliding_window_cache")) {
    decline_extensions(
        node, kInputs, kScoresOutput + 1,
        {"causal", "do_rotary", "k_norm_epsilon", "k_quant_type", "kv_cache_bit_width", "kv_num_heads",
         "local_window_size", "num_heads", "q_norm_epsilon", "qk_norm_epsilon", "qk_output",
         "rotary_interleaved", "scale", "sliding_window_cache", "smooth_softmax", "softcap", "v_quant_type"});
    decline_unless(node.output(1) && node.output(2), "present_key and present_value are required");
    check_types(node, on_cpu_ ? is_sized : is_half,
                {kKey, kValue, kCos, kSin, kBias, kSink, kQueryNorm, kKeyNorm});
    require_pairs(node, {kKey, kPastKey, kCos, kQueryNorm});
    require(!rotary_ || node.input(kCos), "do_rotary needs cos_cache and sin_cache");

    fixed_ = read_attention(node);
    read_preparation(node, fixed_);
    cuda::Scoring& scoring = fixed_.scoring;
    scoring.causal = flag(node, "causal", true);
    scoring.has_sink = node.input(kSink) || node.int_attribute("smooth_softmax") == 1;
    const bool windowed = node.int_attribute("local_window_size").value_or(-1) > 0;
    require(scoring.causal || !windowed, "local_window_size needs causal attention");
    require(!node.input(kValid) || (scoring.causal && node.input(kPastKey)),
            "query_seqlens needs causal attention and a past");
    require(!sliding_ || (windowed && node.input(kPastKey)),
            "sliding_window_cache needs local_window_size and a past");

    const int64_t query_heads = fixed_.heads + (node.input(kKey) ? 0 : 2 * fixed_.kv_heads),
                  width = declared(node, kQuery, 2);
    if (on_cpu_) leave_to_the_runtime(node, width < 0 ? declared(node, kPastKey, 3) : width / query_heads);
    const int64_t bits = node.int_attribute("kv_cache_bit_width").value_or(0);
    require(bits == 0 || bits == 4 || bits == 8, "kv_cache_bit_width must be 4 or 8, got ", bits);
    fixed_.quantization = read_quantization(node, node.output(1).type, bits == 4, kKeyScale);
    if (width >= 0) check_head_size(width / query_heads, fixed_);
    if (const int64_t size = declared(node, kPastKey, 3); size >= 0)
      check_head_size(bits == 4 ? 2 * size : size, fixed_);
    if (const int64_t pairs = declared(node, kCos, 1); rotary_ && pairs >= 0) check_pairs(pairs);
    decline_unless(declared(node, kKey, 1) != 0, "a key with no tokens is not supported");
    read_score_stage(node);
  }

  void run(Context& context) override {
    cuda::Attention p = fixed_;
    const Shape shape = context.input(kQuery).shape;
    require(shape.rank() == 3, "query must be [batch, tokens, width], got ", shape);
    p.batch = limited(shape[0], 1, cuda::kMaxAttentionBatch, "the batch size");
    p.tokens = limited(shape[1], 1, cuda::kMaxAttentionLength / p.heads, "the number of tokens");
    bind_new_tokens(context, p, {p.batch, p.tokens});
    bind_norms(context, p, kQueryNorm);
    bind_cache(context, p);
    bind_scales(context, p, kKeyScale);
    if (rotary_) bind_rotary(context, p, kCos), bind_positions(context.input(kPositions), p);
    p.scoring.sink = data_of(context.input(kSink), "head_sink", {p.heads});
    p.scoring.bias = bind_bias(context.input(kBias), "attention_bias", p, p.tokens);
    if (!on_cpu_) {
      run_attention(p, context);
      if (score_stage_) write_scores(p, context);
      return;
    }
    if (p.scoring.scale == 0) p.scoring.scale = 1 / std::sqrt(static_cast<float>(p.head_size));
    cpu::attend(p, context.parallel());
  }

 private:
  void read_score_stage(const Node& node) {
    const int kind = ranged_attribute(node, "qk_output", 0, 0, 2);
    require((kind != 0) == bool(node.output(kScoresOutput)), "qk_output and output_qk must come together");
    if (kind == 0) return;
    decline_unless(!on_cpu_ && !sliding_ && fixed_.quantization.type == cuda::CacheType::plain,
                   "qk_output needs the GPU, and a cache that is neither quantized nor sliding");
    score_stage_ = kind == 1 ? cuda::ScoreStage::masked : cuda::ScoreStage::weights;
  }

  // After the attention, which has put the new keys in the cache.
  void write_scores(cuda::Attention p, Context& context) const {
    if constexpr (kWithCuda) {
      const int width = *context.input(kTotal).as<int32_t>();
      const Tensor scores = context.output(kScoresOutput, {p.batch, p.heads, p.tokens, width});
      const cuda::Scratch scratch = scratch_of(context);
      complete(p, context);
      const int64_t query_bytes = Shape{p.batch, p.tokens, p.heads, p.head_size}.elements() * size_of(p.type);
      p.query = cuda::prepare_queries(p, scratch(query_bytes), context.stream());
      cuda::write_scores(
          p, {.stage = *score_stage_, .hides_with_zero = true, .data = scores.data, .width = width}, scratch,
          context.stream());
    }
  }

  // The runtime has a CPU kernel too, so ours takes no node that it might then refuse or read differently.
  void leave_to_the_runtime(const Node& node, int64_t size) const {
    decline_unless(node.input(kQuery).type == DType::f32 && node.output(1).type == DType::f32,
                   "the CPU kernel takes only float32");
    for (const auto& [input, name] :
         {std::pair{kPositions, "position_ids"}, {kBias, "attention_bias"}, {kValid, "query_seqlens"}})
      decline_unless(!node.input(input), "the CPU kernel takes no ", name);
    decline_unless(!sliding_, "the CPU kernel takes no sliding_window_cache");
    decline_unless(size > 0 && size % cpu::kHeadSizeStep == 0 && size <= cpu::kMaxHeadSize,
                   "the CPU kernel needs a declared head size that is a multiple of ", cpu::kHeadSizeStep,
                   " up to ", cpu::kMaxHeadSize);
    decline_unless(!node.input(kCos) || declared(node, kCos, 1) >= 0,
                   "the rotary tables' width is not declared");
  }

  // total_sequence_length only sizes `present`: a captured graph would keep its value.
  void bind_cache(Context& context, cuda::Attention& p) const {
    const Tensor last = context.input(kLast), valid = context.input(kValid);
    const Tensor total = context.input(kTotal), past = context.input(kPastKey);
    require(last.shape.elements() == p.batch, "seqlens_k must have ", p.batch, " entries, got ", last.shape);
    require(!valid || valid.shape.elements() == p.batch, "query_seqlens must have ", p.batch,
            " entries, got ", valid.shape);
    require(total.shape.elements() == 1, "total_sequence_length must be one number, got ", total.shape);
    require(!past || past.shape.rank() == 4, "past_key must have 4 dimensions, got ", past.shape);

    const int held =
        limited(past ? past.shape[2] : 0, 0, cuda::kMaxAttentionLength - p.tokens, "the cache's length");
    const int longest = limited(*total.as<int32_t>(), 1, cuda::kMaxAttentionLength, "total_sequence_length");
    const int capacity = sliding_ ? held : std::max(held, longest);
    require(!sliding_ || held >= p.scoring.window, "a sliding cache of ", held, " cannot hold a window of ",
            p.scoring.window);
    p.lengths = {.last = last.as<int32_t>(), .valid = valid.as<int32_t>(), .sliding = sliding_ ? held : 0};

    Shape shape{p.batch, p.kv_heads, held, p.quantization.bits == 4 ? p.head_size / 2 : p.head_size};
    p.past = {data_of(past, "past_key", shape), data_of(context.input(kPastValue), "past_value", shape), held,
              cuda::Strides::by_head(p.kv_heads, held, p.head_size)};
    shape[2] = capacity;
    p.present = {context.output(1, shape).data, context.output(2, shape).data, capacity,
                 cuda::Strides::by_head(p.kv_heads, capacity, p.head_size)};
    require(capacity == held || (p.present.keys != p.past.keys && p.present.values != p.past.values),
            "total_sequence_length is ", capacity, " but the shared cache holds ", held);
  }

  static void bind_positions(const Tensor& positions, cuda::Attention& p) {
    if (!positions) return;
    require(positions.shape.rank() == 2 && positions.shape[0] == p.batch && positions.shape[1] >= p.tokens,
            "position_ids must be [", p.batch, ", ", p.tokens, "], got ", positions.shape);
    p.rotary.positions = positions.as<int64_t>();
    p.rotary.stride = positions.shape[1];
  }

  bool on_cpu_, rotary_, sliding_;
  std::optional<cuda::ScoreStage> score_stage_;
  cuda::Attention fixed_;  // what the attributes settle
};

// What an automatic budget leaves free for the node's keys and values.
int64_t cache_bytes(const Node& node) {
  constexpr int64_t kUsualContext = 8192, kUsualHeadSize = 128;
  const auto size = [&](int axis, int64_t usual) {
    const std::optional<Shape>& past = node.input(kPastKey).shape;
    return past && past->rank() == 4 && (*past)[axis] >= 0 ? (*past)[axis] : usual;
  };
  const Shape shape{2 * size_of(node.input(kQuery).type), size(0, 1), *node.int_attribute("kv_num_heads"),
                    size(2, kUsualContext), size(3, kUsualHeadSize)};
  return std::min(shape.elements(), int64_t{1} << 40);
}

}  // namespace

Operator group_query_attention() {
  Operator entry{
      .domain = "com.microsoft", .name = "GroupQueryAttention", .on_cpu = true, .host_inputs = {kTotal}};
  entry.check = [](const Node& node, Session& session) { GroupQueryAttention{node, session.device()}; };
  entry.create = [](const Node& node, Session& session) -> std::unique_ptr<Kernel> {
    auto kernel = std::make_unique<GroupQueryAttention>(node, session.device());
    session.kv_cache_bytes += cache_bytes(node);
    return kernel;
  };
  return entry;
}

}  // namespace spillway::ops
