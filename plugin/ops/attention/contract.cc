#include "ops/attention/contract.h"

#include <algorithm>
#include <cmath>

#include "cuda/onnx/dense/float_attention.h"

namespace spillway::ops {
namespace {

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
  const int64_t window = node.int_attribute("local_window_size").value_or(-1),
                most = cuda::kMaxAttentionLength;
  decline_unless(window == -1 || window > 0, "local_window_size must be -1 or positive, got ", window);
  return {
      .scale = scale, .softcap = cap, .window = static_cast<int>(window < 0 ? most : std::min(window, most))};
}

}  // namespace

void require_pairs(const Node& node, std::initializer_list<int> firsts) {
  for (const int first : firsts) {
    const Value &a = node.input(first), &b = node.input(first + 1);
    require(bool(a) == bool(b), "inputs ", first, " and ", first + 1, " come together, got only ", a.name,
            b.name);
  }
}

int head_count(const Node& node, const char* name) {
  return limited(node.int_attribute(name).value_or(0), 1, 1 << 16, name);
}

cuda::Attention read_attention(const Node& node, const char* heads_name) {
  cuda::Attention p{.type = node.input(0).type, .scoring = read_scoring(node)};
  if (!heads_name) return p;
  p.heads = head_count(node, heads_name);
  p.kv_heads = node.int_attribute("kv_num_heads") ? head_count(node, "kv_num_heads") : p.heads;
  require(p.heads % p.kv_heads == 0, heads_name, " (", p.heads, ") must be a multiple of kv_num_heads (",
          p.kv_heads, ")");
  return p;
}

void read_preparation(const Node& node, cuda::Attention& p) {
  p.query.epsilon = epsilon(node, "q_norm_epsilon");
  p.key.epsilon = epsilon(node, "k_norm_epsilon");
  p.rotary.interleaved = flag(node, "rotary_interleaved");
  p.rotary.offset = limited(node.int_attribute("rotary_offset").value_or(0), 0, 1 << 16, "rotary_offset");
  require(p.rotary.offset % 8 == 0, "rotary_offset must be a multiple of 8, got ", p.rotary.offset);
}

cuda::Quantization read_quantization(const Node& node, DType type, bool nibbles, int key_scale_input) {
  using enum cuda::CacheType;
  const bool quantized = type != node.input(0).type;
  decline_unless(!quantized || type == DType::i8 || type == DType::e4m3 || (type == DType::u8 && nibbles),
                 "a cache of ", type, " is not supported", type == DType::u8 ? " unless it holds int4" : "");
  require(!nibbles || type == DType::u8, "a cache of int4 must be uint8, not ", type);
  const auto scales = [&](const char* name, int input) {
    const std::string kind = node.string_attribute(name).value_or("NONE");
    require(kind == "NONE" || kind == "PER_TENSOR" || kind == "PER_CHANNEL", name,
            " must be NONE, PER_TENSOR or PER_CHANNEL, got ", kind);
    require((kind != "NONE") == quantized, name, " is ", kind, " but the cache is ", type);
    require(bool(node.input(input)) == quantized, name, " is ", kind,
            quantized ? " but there is no scale" : " but there is a scale");
    return cuda::Quantization::Scales{.by_channel = kind == "PER_CHANNEL"};
  };
  return {!quantized          ? plain
          : nibbles           ? int4
          : type == DType::i8 ? int8
                              : e4m3,
          !quantized ? 16
          : nibbles  ? 4
                     : 8,
          scales("k_quant_type", key_scale_input), scales("v_quant_type", key_scale_input + 1)};
}

int64_t declared(const Node& node, int input, int axis) {
  const std::optional<Shape>& shape = node.input(input).shape;
  return shape && axis < shape->rank() ? (*shape)[axis] : -1;
}

int check_head_size(int64_t size, const cuda::Attention& p) {
  const int step = 128 / p.quantization.bits;
  decline_unless(size > 0 && size % step == 0 && size <= cuda::kMaxHeadSize,
                 "the head size must be a multiple of ", step, " up to ", cuda::kMaxHeadSize, ", got ", size);
  return static_cast<int>(size);
}

void check_latent_sizes(int64_t key_size, int64_t value_size) {
  require(value_size > 0 && value_size <= key_size, "latent values of ", value_size,
          " elements do not fit keys of ", key_size);
  decline_unless((key_size | value_size) % 8 == 0 && key_size <= cuda::kMaxLatentSize &&
                     value_size <= cuda::kMaxHeadSize,
                 "latent keys and values must be multiples of 8, up to ", cuda::kMaxLatentSize, " and ",
                 cuda::kMaxHeadSize, ", got ", key_size, " and ", value_size);
}

void check_pairs(int64_t pairs) {
  decline_unless(pairs > 0 && pairs % 8 == 0, "the rotary tables' width must be a multiple of 8, got ",
                 pairs);
}

void bind_new_tokens(Context& context, cuda::Attention& p, const Shape& outer) {
  const Tensor query = context.input(0);
  const bool packed = !context.input(1);
  const int heads = p.heads + (packed ? 2 * p.kv_heads : 0);
  require(query.shape.back() % heads == 0, "the query's width must be ", heads, " x head size, got ",
          query.shape);
  p.head_size = check_head_size(query.shape.back() / heads, p);
  const int width = p.heads * p.head_size, kv_width = p.kv_heads * p.head_size;
  const int64_t entry_tokens = outer.rank() == 1 ? 0 : p.tokens;
  Shape kv_shape = outer;
  kv_shape.push_back(kv_width);
  const auto at = [&](int column) { return query.as<uint8_t>() + int64_t{column} * size_of(p.type); };
  p.query.data = query.data;
  p.key.data = packed ? at(width) : data_of(context.input(1), "key", kv_shape);
  p.value.data = packed ? at(width + kv_width) : data_of(context.input(2), "value", kv_shape);
  p.query.strides = cuda::Strides::by_token(entry_tokens, query.shape.back(), p.head_size);
  p.key.strides = p.value.strides =
      packed ? p.query.strides : cuda::Strides::by_token(entry_tokens, kv_width, p.head_size);
  Shape shape = outer;
  shape.push_back(width);
  p.output = context.output(0, shape).data;
  p.output_strides = cuda::Strides::by_token(entry_tokens, width, p.head_size);
}

void bind_norms(Context& context, cuda::Attention& p, int query_input) {
  p.query.norm_weight = data_of(context.input(query_input), "q_norm_weight", {p.head_size});
  p.key.norm_weight = data_of(context.input(query_input + 1), "k_norm_weight", {p.head_size});
}

void bind_rotary(Context& context, cuda::Attention& p, int cos_input) {
  const Tensor cos = context.input(cos_input);
  const int most = (p.head_size - p.rotary.offset) / 2;
  require(cos.shape.rank() == 2 && cos.shape[1] <= most, "cos_cache must be [positions, at most ", most,
          "], got ", cos.shape);
  check_pairs(cos.shape[1]);
  p.rotary.cos = cos.data;
  p.rotary.sin = data_of(context.input(cos_input + 1), "sin_cache", cos.shape);
  p.rotary.length = cos.shape[0];
  p.rotary.pairs = static_cast<int>(cos.shape[1]);
}

void bind_scales(Context& context, cuda::Attention& p, int key_input) {
  if (p.quantization.type == cuda::CacheType::plain) return;
  for (const bool values : {false, true}) {
    cuda::Quantization::Scales& scales = values ? p.quantization.values : p.quantization.keys;
    const Tensor tensor = context.input(key_input + values);
    const int count = scales.by_channel ? p.kv_heads * p.head_size : 1;
    require(tensor.shape.elements() == count, values ? "v_scale" : "k_scale", " must have ", count,
            " elements, got ", tensor.shape);
    scales.data = tensor.as<float>();
  }
}

void bind_pages(Context& context, cuda::Attention& p, int keys_input, int table_input, int slots_input) {
  const Tensor keys = context.input(keys_input), table = context.input(table_input);
  require(keys.shape.rank() == 4, "key_cache must have 4 dimensions, got ", keys.shape);
  require(table.shape.rank() == 2 && table.shape[0] == p.batch, "block_table must be [", p.batch,
          ", blocks], got ", table.shape);
  const int size = limited(keys.shape[1], 1, cuda::kMaxAttentionLength, "the block size");
  p.pages = {.table = table.as<int32_t>(),
             .slots = static_cast<int32_t*>(data_of(context.input(slots_input), "slot_mapping", {p.tokens})),
             .per_entry = limited(table.shape[1], 1, cuda::kMaxAttentionLength / size,
                                  "the number of blocks a sequence"),
             .size = size,
             .count = narrow<int>(keys.shape[0], "the number of blocks")};
  const Shape shape{p.pages.count, size, p.kv_heads,
                    p.quantization.bits == 4 ? p.head_size / 2 : p.head_size};
  p.present = {data_of(keys, "key_cache", shape),
               data_of(context.input(keys_input + 1), "value_cache", shape), p.pages.per_entry * size,
               cuda::Strides::by_token(size, p.kv_heads * p.head_size, p.head_size)};
}

void return_pages(Context& context, int keys_input) {
  for (const int i : {0, 1}) {
    if (!context.input(keys_input + i)) continue;
    const Tensor cache = context.input(keys_input + i), out = context.output(1 + i, cache.shape);
    if constexpr (kWithCuda) {
      if (out && out.data != cache.data) cuda::copy(out.data, cache.data, cache.bytes(), context.stream());
    }
  }
}

cuda::Bias bind_bias(const Tensor& tensor, const char* name, const cuda::Attention& p, int64_t tokens) {
  if (!tensor) return {};
  const Shape wanted{p.batch, p.heads, tokens};
  Shape shape = tensor.shape;
  if (shape.rank() < 4) shape.insert(shape.begin(), 4 - shape.rank(), 1);
  const auto fits = [&](int axis) { return shape[axis] == 1 || shape[axis] == wanted[axis]; };
  require(shape.rank() == 4 && fits(0) && fits(1) && fits(2) && shape[3] > 0, name, " is ", tensor.shape,
          ", whose leading axes do not broadcast to ", wanted);
  const auto stride = [&](int axis) { return shape[axis] == 1 ? 0 : shape.product(axis + 1, 4); };
  return {tensor.data,
          {stride(0), stride(1), stride(2)},
          limited(shape[3], 1, cuda::kMaxAttentionLength, "the number of keys")};
}

bool complete(cuda::Attention& p, Context& context) {
  if (p.scoring.scale == 0) p.scoring.scale = 1 / std::sqrt(static_cast<float>(p.head_size));
  if (p.value_size == 0) p.value_size = p.head_size;
  p.fault = context.fault();
  return p.batch > 0 && p.tokens > 0;
}

void run_attention(cuda::Attention p, [[maybe_unused]] bool tf32, Context& context) {
  if (is_half(p.type)) return run_attention(p, context);
  if constexpr (kWithCuda) {
    if (complete(p, context)) cuda::attend_in_float(p, tf32, context.stream());
  }
}

void run_attention(cuda::Attention p, Context& context) {
  if constexpr (kWithCuda) {
    if (!complete(p, context)) return;
    const int64_t bytes = cuda::workspace_bytes(p);
    cuda::attend(p, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
  }
}

}  // namespace spillway::ops
