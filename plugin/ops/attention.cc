// com.microsoft's GroupQueryAttention.
#include "cuda/attention.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "cpu/attention.h"
#include "ops/decoder.h"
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
  kInputs
};

void decline_other_features(const Node& node) {
  static const std::set<std::string> kKnown = {
      "causal",       "do_rotary",          "k_norm_epsilon", "k_quant_type",         "kv_cache_bit_width",
      "kv_num_heads", "local_window_size",  "num_heads",      "q_norm_epsilon",       "qk_norm_epsilon",
      "qk_output",    "rotary_interleaved", "scale",          "sliding_window_cache", "smooth_softmax",
      "softcap",      "v_quant_type"};
  for (const std::string& name : node.attribute_names()) {
    decline_unless(kKnown.contains(name), "the attribute ", name, " is not supported");
  }
  for (const char* name : {"kv_cache_bit_width", "qk_output", "sliding_window_cache"}) {
    decline_unless(node.int_attribute(name).value_or(0) == 0, name, " is not supported");
  }
  for (const char* name : {"k_quant_type", "v_quant_type"}) {
    decline_unless(node.string_attribute(name).value_or("NONE") == "NONE", "a quantized cache (", name,
                   ") is not supported");
  }
  decline_unless(!node.input(kKeyScale) && !node.input(kValueScale), "k_scale and v_scale are not supported");
  decline_unless(!node.input(kBias), "attention_bias is not supported");
  decline_unless(!node.input(kInputs), "query_seqlens is not supported");
  for (size_t index = kInputs; index < node.inputs.size(); ++index) {
    decline_unless(!node.input(index), "input ", index, " is not supported");
  }
  for (size_t index = 3; index < node.outputs.size(); ++index) {
    decline_unless(!node.output(index), "only output, present_key and present_value are computed");
  }
  decline_unless(node.output(1) && node.output(2), "present_key and present_value are required");
}

bool flag(const Node& node, const char* name, int64_t fallback) {
  const int64_t value = node.int_attribute(name).value_or(fallback);
  require(value == 0 || value == 1, name, " must be 0 or 1, got ", value);
  return value == 1;
}

float epsilon(const Node& node, const char* name) {
  const float value =
      node.float_attribute(name).value_or(node.float_attribute("qk_norm_epsilon").value_or(1e-6f));
  require(std::isfinite(value) && value > 0, name, " must be finite and positive, got ", value);
  return value;
}

cuda::Scoring read_scoring(const Node& node) {
  const float scale = node.float_attribute("scale").value_or(0),
              cap = node.float_attribute("softcap").value_or(0);
  decline_unless(std::isfinite(scale) && scale >= 0, "scale must be finite and not negative, got ", scale);
  decline_unless(std::isfinite(cap) && cap >= 0, "softcap must be finite and not negative, got ", cap);
  const int64_t window = node.int_attribute("local_window_size").value_or(-1);
  const bool causal = flag(node, "causal", 1);
  decline_unless(window == -1 || window > 0, "local_window_size must be -1 or positive, got ", window);
  require(window == -1 || causal, "local_window_size needs causal attention");
  return {.scale = scale,
          .softcap = cap,
          .window = window < 0 || window > cuda::kMaxAttentionLength ? cuda::kMaxAttentionLength
                                                                     : static_cast<int>(window),
          .causal = causal,
          .has_sink = node.input(kSink) || node.int_attribute("smooth_softmax") == 1};
}

// Null for an absent tensor.
void* data_of(const Tensor& tensor, const char* name, const Shape& shape) {
  require(!tensor || tensor.shape == shape, name, " must be ", shape, ", got ", tensor.shape);
  return tensor.data;
}

class GroupQueryAttention : public Kernel {
 public:
  GroupQueryAttention(const Node& node, Device device)
      : on_cpu_(device == Device::cpu), packed_(!node.input(kKey)), rotary_(flag(node, "do_rotary", 0)) {
    decline_other_features(node);
    check_types(node, on_cpu_ ? is_sized : is_half,
                {kKey, kValue, kPastKey, kPastValue, kCos, kSin, kSink, kQueryNorm, kKeyNorm});
    for (const Input first : {kKey, kPastKey, kCos, kQueryNorm}) {
      const Value &a = node.input(first), &b = node.input(first + 1);
      require(bool(a) == bool(b), "inputs ", int{first}, " and ", first + 1, " come together, got only ",
              a.name, b.name);
    }
    require(!rotary_ || node.input(kCos), "do_rotary needs cos_cache and sin_cache");

    constexpr int kMaxHeads = 1 << 16;
    fixed_.type = node.input(kQuery).type;
    fixed_.heads = limited(node.int_attribute("num_heads").value_or(0), 1, kMaxHeads, "num_heads");
    fixed_.kv_heads = limited(node.int_attribute("kv_num_heads").value_or(0), 1, kMaxHeads, "kv_num_heads");
    require(fixed_.heads % fixed_.kv_heads == 0, "num_heads (", fixed_.heads,
            ") must be a multiple of kv_num_heads (", fixed_.kv_heads, ")");
    fixed_.scoring = read_scoring(node);
    fixed_.query.epsilon = epsilon(node, "q_norm_epsilon");
    fixed_.key.epsilon = epsilon(node, "k_norm_epsilon");
    fixed_.rotary.interleaved = flag(node, "rotary_interleaved", 0);

    if (on_cpu_) leave_to_the_runtime(node);
    if (const int64_t width = declared(node, kQuery, 2); width >= 0) check_head_size(width / query_heads());
    if (const int64_t size = declared(node, kPastKey, 3); size >= 0) check_head_size(size);
    if (const int64_t pairs = declared(node, kCos, 1); rotary_ && pairs >= 0) check_pairs(pairs);
    decline_unless(declared(node, kKey, 1) != 0, "a key with no tokens is not supported");
  }

  void run(Context& context) override {
    cuda::Attention p = fixed_;
    bind_tokens(context, p);
    bind_cache(context, p);
    if (rotary_) bind_rotary(context, p);
    if (p.scoring.scale == 0) p.scoring.scale = 1 / std::sqrt(static_cast<float>(p.head_size));
    p.scoring.sink = data_of(context.input(kSink), "head_sink", {p.heads});
    p.output = context.output(0, {p.batch, p.tokens, p.heads * p.head_size}).data;
    if (on_cpu_) {
      cpu::attend(p, context.parallel());
    } else if constexpr (kWithCuda) {
      p.fault = context.fault();
      const int64_t bytes = cuda::workspace_bytes(p);
      cuda::attend(p, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
    }
  }

 private:
  // Negative where the graph does not say.
  static int64_t declared(const Node& node, Input input, int axis) {
    const std::optional<Shape>& shape = node.input(input).shape;
    return shape && axis < shape->rank() ? (*shape)[axis] : -1;
  }

  // The runtime has a CPU kernel too, so ours takes no node that it might then refuse or read differently.
  void leave_to_the_runtime(const Node& node) const {
    decline_unless(node.input(kQuery).type == DType::f32, "the CPU kernel takes only float32");
    decline_unless(!node.input(kPositions), "the CPU kernel takes no position_ids");
    const int64_t width = declared(node, kQuery, 2),
                  size = width < 0 ? declared(node, kPastKey, 3) : width / query_heads();
    decline_unless(size > 0 && size % cpu::kHeadSizeStep == 0,
                   "the CPU kernel needs a declared head size that is a multiple of ", cpu::kHeadSizeStep);
    decline_unless(!node.input(kCos) || declared(node, kCos, 1) >= 0,
                   "the rotary tables' width is not declared");
  }

  static int check_head_size(int64_t size) {
    decline_unless(size > 0 && size % 8 == 0 && size <= cuda::kMaxHeadSize,
                   "the head size must be a multiple of 8 up to ", cuda::kMaxHeadSize, ", got ", size);
    return static_cast<int>(size);
  }

  static void check_pairs(int64_t pairs) {
    decline_unless(pairs > 0 && pairs % 8 == 0, "the rotary tables' width must be a multiple of 8, got ",
                   pairs);
  }

  int query_heads() const { return fixed_.heads + (packed_ ? 2 * fixed_.kv_heads : 0); }

  void bind_tokens(Context& context, cuda::Attention& p) const {
    const Tensor query = context.input(kQuery);
    require(query.shape.rank() == 3 && query.shape[2] % query_heads() == 0, "query must be [batch, tokens, ",
            query_heads(), " x head size], got ", query.shape);
    p.batch = limited(query.shape[0], 1, cuda::kMaxAttentionBatch, "the batch size");
    p.tokens = limited(query.shape[1], 1, cuda::kMaxAttentionLength / p.heads, "the number of tokens");
    p.head_size = check_head_size(query.shape[2] / query_heads());
    const int width = p.heads * p.head_size, kv_width = p.kv_heads * p.head_size;
    p.query.data = query.data;
    p.query.stride = query_heads() * p.head_size;
    p.key.stride = p.value.stride = packed_ ? p.query.stride : kv_width;
    const Shape kv_shape{p.batch, p.tokens, kv_width};
    const auto at = [&](int column) { return query.as<uint8_t>() + column * size_of(p.type); };
    p.key.data = packed_ ? at(width) : data_of(context.input(kKey), "key", kv_shape);
    p.value.data = packed_ ? at(width + kv_width) : data_of(context.input(kValue), "value", kv_shape);
    p.query.norm_weight = data_of(context.input(kQueryNorm), "q_norm_weight", {p.head_size});
    p.key.norm_weight = data_of(context.input(kKeyNorm), "k_norm_weight", {p.head_size});
  }

  // total_sequence_length only sizes `present`: a captured graph would keep its value.
  static void bind_cache(Context& context, cuda::Attention& p) {
    const Tensor last = context.input(kLast), total = context.input(kTotal), past = context.input(kPastKey);
    require(last.shape.elements() == p.batch, "seqlens_k must have ", p.batch, " entries, got ", last.shape);
    require(total.shape.elements() == 1, "total_sequence_length must be one number, got ", total.shape);
    require(!past || past.shape.rank() == 4, "past_key must have 4 dimensions, got ", past.shape);
    p.last = last.as<int32_t>();

    Shape shape{p.batch, p.kv_heads, past ? past.shape[2] : 0, p.head_size};
    p.past = {data_of(past, "past_key", shape), data_of(context.input(kPastValue), "past_value", shape),
              limited(shape[2], 0, cuda::kMaxAttentionLength, "the cache's length")};
    const int capacity = std::max(p.past.capacity, limited(*total.as<int32_t>(), 1, cuda::kMaxAttentionLength,
                                                           "total_sequence_length"));
    shape[2] = capacity;
    p.present = {context.output(1, shape).data, context.output(2, shape).data, capacity};
    require(
        capacity == p.past.capacity || (p.present.keys != p.past.keys && p.present.values != p.past.values),
        "total_sequence_length is ", capacity, " but the shared cache holds ", p.past.capacity);
  }

  static void bind_rotary(Context& context, cuda::Attention& p) {
    const Tensor cos = context.input(kCos), positions = context.input(kPositions);
    require(cos.shape.rank() == 2 && cos.shape[1] <= p.head_size / 2,
            "cos_cache must be [positions, at most ", p.head_size / 2, "], got ", cos.shape);
    check_pairs(cos.shape[1]);
    p.rotary.cos = cos.data;
    p.rotary.sin = data_of(context.input(kSin), "sin_cache", cos.shape);
    p.rotary.length = cos.shape[0];
    p.rotary.pairs = static_cast<int>(cos.shape[1]);
    if (!positions) return;
    require(positions.shape.rank() == 2 && positions.shape[0] == p.batch && positions.shape[1] >= p.tokens,
            "position_ids must be [", p.batch, ", ", p.tokens, "], got ", positions.shape);
    p.rotary.positions = positions.as<int64_t>();
    p.rotary.stride = positions.shape[1];
  }

  bool on_cpu_, packed_, rotary_;
  cuda::Attention fixed_{};  // what the attributes settle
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

void add_attention_operators(std::vector<Operator>& list) {
  Operator entry{
      .domain = "com.microsoft", .name = "GroupQueryAttention", .on_cpu = true, .host_inputs = {kTotal}};
  entry.check = [](const Node& node, Session& session) { GroupQueryAttention{node, session.device()}; };
  entry.create = [](const Node& node, Session& session) -> std::unique_ptr<Kernel> {
    auto kernel = std::make_unique<GroupQueryAttention>(node, session.device());
    session.kv_cache_bytes += cache_bytes(node);
    return kernel;
  };
  list.push_back(entry);
}

}  // namespace spillway::ops
