// Attention over a padded batch with masks: MultiHeadAttention, and com.microsoft's and ONNX's Attention.
#include <algorithm>
#include <cmath>

#include "cuda/attention/scores.h"
#include "cuda/attention/staging.h"
#include "ops/attention/small_heads.h"

namespace spillway::ops {
namespace {

using cuda::KeyMask;
using cuda::Strides;

void bind_batch(cuda::Attention& p, int64_t batch, int64_t tokens) {
  p.batch = limited(batch, 0, cuda::kMaxAttentionBatch, "the batch size");
  p.tokens = limited(tokens, 0, cuda::kMaxAttentionLength / p.heads, "the number of tokens");
}

// A tensor of the batch: [batch, tokens, heads x size], or if `by_head`, [batch, heads, tokens, size].
struct Layout {
  Shape shape;
  Strides strides;

  Layout(int batch, int heads, int tokens, int size, bool by_head)
      : shape(by_head ? Shape{batch, heads, tokens, size} : Shape{batch, tokens, heads * size}),
        strides(by_head ? Strides::by_head(heads, tokens, size)
                        : Strides::by_token(tokens, heads * size, size)) {}

  Source of(const Tensor& tensor, const char* name) const { return {data_of(tensor, name, shape), strides}; }
};

void bind_output(Context& context, cuda::Attention& p, bool by_head) {
  const Layout layout(p.batch, p.heads, p.tokens, p.value_size, by_head);
  p.output = context.output(0, layout.shape).data;
  p.output_strides = layout.strides;
}

// Keys and values that are both by token, or both by head.
void bind_keys(Context& context, const cuda::Attention& p, Sources& sources) {
  const Tensor key = context.input(1);
  const bool by_head = key.shape.rank() == 4;
  require(by_head || key.shape.rank() == 3, "key must have 3 or 4 dimensions, got ", key.shape);
  const int keys = sources.keys =
      limited(key.shape[1 + by_head], 0, cuda::kMaxAttentionLength, "the number of keys");
  sources.key = Layout(p.batch, p.kv_heads, keys, p.head_size, by_head).of(key, "key");
  sources.value = Layout(p.batch, p.kv_heads, keys, p.value_size, by_head).of(context.input(2), "value");
}

// Past keys and values in two inputs, and the present ones in outputs 1 and 2.
void bind_history(Context& context, cuda::Attention& p, int past_input, int keys) {
  const Tensor past = context.input(past_input);
  require(!past || past.shape.rank() == 4, "past_key must have 4 dimensions, got ", past.shape);
  const int held = p.lengths.offset =
      limited(past ? past.shape[2] : 0, 0, cuda::kMaxAttentionLength, "the past's length");
  const auto shape = [&](int64_t length, int size) { return Shape{p.batch, p.kv_heads, length, size}; };
  p.past = {data_of(past, "past_key", shape(held, p.head_size)),
            data_of(context.input(past_input + 1), "past_value", shape(held, p.value_size)), held};
  const int64_t total = int64_t{held} + keys;
  p.present = {context.output(1, shape(total, p.head_size)).data,
               context.output(2, shape(total, p.value_size)).data};
}

// Makes one bias of `p`'s and the mask, which is `width` keys wide.
void join_mask(const KeyMask& mask, int width, cuda::Attention& p, Context& context) {
  cuda::Bias& bias = p.scoring.bias;
  const bool by_entry = mask.kind == KeyMask::Kind::ends || mask.kind == KeyMask::Kind::ranges;
  const int batch = by_entry || mask.strides.entry || bias.strides.entry ? p.batch : 1;
  const int heads = mask.strides.head || bias.strides.head ? p.heads : 1;
  const int tokens = mask.strides.token || bias.strides.token ? p.tokens : 1;
  Tensor sum{nullptr, p.type, {batch, heads, tokens, width}};
  if (sum.bytes() == 0) return;
  sum.data = context.scratch(sum.bytes());
  cuda::add_mask(mask, bias, p.type, batch, heads, tokens, width, sum.data, context.stream());
  bias = bind_bias(sum, "the mask", p, p.tokens);
}

constexpr int kScoresOutput = 3;

void bind_any_sources(const Sources& sources, cuda::Attention& p, Context& context) {
  has_small_heads(p) ? bind_padded_sources(sources, p, context) : bind_sources(sources, p, context);
}

// `given` is the problem before its sources were bound. The scores come first, as the queries may be waiting
// in the output.
void run_with_scores(cuda::Attention p, const cuda::Attention& given, cuda::ScoreOutput wanted, bool tf32,
                     Context& context) {
  const Tensor scores = context.output(kScoresOutput, {p.batch, p.heads, p.tokens, p.present.capacity});
  if (scores && scores.bytes() > 0 && complete(p, context)) {
    wanted.data = scores.data, wanted.width = p.present.capacity;
    cuda::write_scores(p, wanted, scratch_of(context), context.stream());
  }
  run_attention(p, tf32, context);
  if (has_small_heads(given)) unpad_output(p, given, context);
}

// What MultiHeadAttention and com.microsoft's Attention share.
class Masked : public Kernel {
 protected:
  Masked(const Node& node, Libraries& libraries)
      : libraries_(libraries),
        fixed_(read_attention(node)),
        fill_(node.float_attribute("mask_filter_value").value_or(-10000)) {
    fixed_.scoring.causal = flag(node, "unidirectional");
  }

  void finish(const Sources& sources, cuda::Attention& p, Context& context, int mask_input) const {
    const cuda::Attention given = p;
    bind_any_sources(sources, p, context);
    attend(p, given, context, mask_input);
  }

  void attend(cuda::Attention& p, const cuda::Attention& given, Context& context, int mask_input) const {
    const int total = p.present.capacity;
    p.scoring.bias = bind_bias(context.input(5), "attention_bias", p, p.tokens);
    require(!p.scoring.bias.data || p.scoring.bias.width == total, "attention_bias must span ", total,
            " keys, got ", p.scoring.bias.width);
    if (const Tensor mask = context.input(mask_input)) join_mask(read_mask(mask, p), total, p, context);
    run_with_scores(p, given, {cuda::ScoreStage::masked}, libraries_.tf32, context);
  }

  Libraries& libraries_;
  cuda::Attention fixed_;

 private:
  KeyMask read_mask(const Tensor& mask, const cuda::Attention& p) const {
    const int64_t batch = p.batch, total = p.present.capacity;
    if (mask.shape == Shape{batch} || mask.shape == Shape{3 * batch + 2})
      return {KeyMask::Kind::ends, mask.data, {}, fill_};
    if (mask.shape == Shape{2 * batch}) return {KeyMask::Kind::ranges, mask.data, {}, fill_};
    if (mask.shape == Shape{batch, total}) return {KeyMask::Kind::flags, mask.data, {total}, fill_};
    require(mask.shape == Shape{batch, p.tokens, total}, "a mask of ", mask.shape, " does not fit ", batch,
            " entries of ", p.tokens, " queries and ", total, " keys");
    return {KeyMask::Kind::flags, mask.data, {p.tokens * total, 0, total}, fill_};
  }

  float fill_;
};

class MultiHeadAttention : public Masked {
 public:
  MultiHeadAttention(const Node& node, Libraries& libraries) : Masked(node, libraries) {
    decline_extensions(node, 10, 4, {"mask_filter_value", "num_heads", "scale", "unidirectional"});
    check_types(node, is_float, {1, 2, 3, 5, 6, 7});
    require_pairs(node, {6});
    require(node.input(1) || !node.input(2), "there is a value but no key");
    require(node.input(kPastLength) || !node.input(kOrigins), "cache_indirection needs past_sequence_length");
    const auto size_of_heads = [&](int input) {
      const std::optional<Shape>& shape = node.input(input).shape;
      return !shape || shape->empty() ? -1 : shape->back() / (shape->rank() == 3 ? fixed_.heads : 1);
    };
    set_declared_sizes(size_of_heads(0), size_of_heads(node.input(2) ? 2 : 0), fixed_,
                       !node.input(kPastLength));
  }

  void run(Context& context) override {
    cuda::Attention p = fixed_;
    const Tensor query = context.input(0), key = context.input(1);
    require(query.shape.rank() == (key ? 3 : 5), "query must have ", key ? 3 : 5, " dimensions, got ",
            query.shape);
    bind_batch(p, query.shape[0], query.shape[1]);
    bind_output(context, p, false);
    Sources sources{};
    if (!key) {
      sources = split_three(data_of(query, "query", {p.batch, p.tokens, p.heads, 3, p.head_size}), p, true);
    } else {
      sources.query = Layout(p.batch, p.heads, p.tokens, p.head_size, false).of(query, "query");
      context.input(2) ? bind_keys(context, p, sources) : bind_packed_keys(key, p, sources);
    }
    bind_projection_bias(context.input(3), p, sources);
    if (key.shape.rank() == 4)
      sources.key.bias = sources.value.bias = nullptr;  // these were a present before
    if (context.input(kPastLength) && context.input(kPastKey)) {
      bind_shared_buffer(sources, p, context);
      return attend(p, p, context, kMask);
    }
    bind_history(context, p, kPastKey, sources.keys);
    finish(sources, p, context, kMask);
  }

  enum Input { kMask = 4, kPastKey = 6, kPastValue, kPastLength, kOrigins };

 private:
  // The past has room for the longest text, and is the present too where the two are bound to one buffer.
  static void bind_shared_buffer(const Sources& sources, cuda::Attention& p, Context& context) {
    const Tensor length = context.input(kPastLength), origins = context.input(kOrigins);
    const Shape shape = context.input(kPastKey).shape;
    require(length.shape.elements() == 1, "past_sequence_length must be one number, got ", length.shape);
    require(shape.rank() == 4, "past_key must have 4 dimensions, got ", shape);
    const int capacity = limited(shape[2], 0, cuda::kMaxAttentionLength, "the past's length");
    const int held = limited(*length.as<int32_t>(), 0, capacity - sources.keys, "past_sequence_length");
    const int total = held + sources.keys;
    require(!origins || (origins.shape.rank() == 3 && origins.shape[2] == capacity &&
                         origins.shape.product(0, 2) == p.batch),
            "cache_indirection must be [batch, beams, ", capacity, "] for ", p.batch, " entries, got ",
            origins.shape);

    const auto append = [&](const Source& fresh, int size, int input, int output, const char* name) {
      const Shape whole{p.batch, p.heads, capacity, size};
      const void* const past = data_of(context.input(input), name, whole);
      const int64_t bytes = whole.elements() * size_of(p.type);
      void* present = context.output(output, whole).data;
      if (!present) present = context.scratch(bytes);
      if (present != past) cuda::copy(present, past, bytes, context.stream());
      const Strides strides = Strides::by_head(p.heads, capacity, size);
      const cuda::HeadCopy copy{fresh.data,    after(present, held * strides.token, p.type),
                                fresh.strides, strides,
                                fresh.bias,    p.heads,
                                sources.keys};
      cuda::copy_heads({&copy, 1}, p.type, 8 * size_of(p.type), p.batch, size, context.stream());
      if (!origins || origins.shape[1] == 1) return Source{present, strides};

      const int head_bytes = size * size_of(p.type);
      void* const gathered = context.scratch(Shape{p.batch, p.heads, total, head_bytes}.elements());
      cuda::gather_beams(
          {present, gathered, origins.as<int32_t>(), p.batch, static_cast<int>(origins.shape[1]), p.heads,
           capacity, held, total, head_bytes, context.fault()},
          context.stream());
      return Source{gathered, Strides::by_head(p.heads, total, size)};
    };
    const Source keys = append(sources.key, p.head_size, kPastKey, 1, "past_key");
    const Source values = append(sources.value, p.value_size, kPastValue, 2, "past_value");
    p.lengths.offset = held;
    bind_sources({sources.query, keys, values, total}, p, context);
  }

  static void bind_packed_keys(const Tensor& both, const cuda::Attention& p, Sources& sources) {
    require(both.shape.rank() == 5, "without value, key must have 5 dimensions, got ", both.shape);
    sources.keys = limited(both.shape[1], 0, cuda::kMaxAttentionLength, "the number of keys");
    const Strides strides = Strides::by_token(sources.keys, 2 * p.heads * p.head_size, 2 * p.head_size);
    sources.key = {data_of(both, "key", {p.batch, sources.keys, p.heads, 2, p.head_size}), strides};
    sources.value = {after(both.data, p.head_size, p.type), strides};
  }
};

class ProjectingAttention : public Masked {
 public:
  ProjectingAttention(const Node& node, Libraries& libraries) : Masked(node, libraries) {
    decline_extensions(node, 7, 2,
                       {"do_rotary", "mask_filter_value", "num_heads", "past_present_share_buffer",
                        "qkv_hidden_sizes", "rotary_embedding_dim", "scale", "unidirectional"});
    for (const char* name : {"do_rotary", "past_present_share_buffer"})
      decline_unless(!flag(node, name), name, " is not supported");
    check_types(node, is_float, {1, 2, 4, 5});
    const std::optional<Shape>& mask = node.input(3).shape;
    decline_unless(!node.input(3) || (mask && mask->rank() < 4),
                   "mask_index must declare at most 3 dimensions");
    libraries.check_product(node, true);
    read_projected_sizes(node, fixed_, true);
    decline_unless(fixed_.value_size == fixed_.head_size || (!node.input(4) && !node.output(1)),
                   "past and present need keys and values of one size");
  }

  void run(Context& context) override {
    cuda::Attention p = fixed_;
    const Tensor input = context.input(0), past = context.input(4);
    require(input.shape.rank() == 3, "input must have 3 dimensions, got ", input.shape);
    require(!past || past.shape.rank() == 5, "past must have 5 dimensions, got ", past.shape);
    bind_batch(p, input.shape[0], input.shape[1]);
    bind_output(context, p, false);
    const int held = p.lengths.offset =
        limited(past ? past.shape[3] : 0, 0, cuda::kMaxAttentionLength, "the past's length");
    Shape shape{2, p.batch, p.heads, held, p.head_size};
    const auto halves = [&](void* both) {
      return cuda::Cache{both, after(both, shape.elements() / 2, p.type), held};
    };
    p.past = halves(data_of(past, "past", shape));
    shape[3] += p.tokens;
    p.present = halves(context.output(1, shape).data);
    finish(project(p, libraries_, context), p, context, 3);
  }
};

// ONNX's.
class StandardAttention : public Kernel {
 public:
  StandardAttention(const Node& node, Libraries& libraries) : libraries_(libraries) {
    decline_extensions(
        node, 7, 4,
        {"is_causal", "kv_num_heads", "left_window_size", "q_num_heads", "qk_matmul_output_mode",
         "right_window_size", "scale", "softcap", "softmax_precision"});
    check_types(node, is_float, {1, 2, 4, 5});
    require_pairs(node, {4});
    require(!node.input(4) || !node.input(6), "nonpad_kv_seqlen cannot come with a past");
    const DType mask = node.input(3).type;
    decline_unless(!node.input(3) || mask == DType::boolean || mask == node.input(0).type,
                   "attn_mask cannot be ", mask);
    decline_unless(node.float_attribute("scale") != 0, "scale must be positive");
    decline_unless(node.int_attribute("softmax_precision") != int64_t(DType::f64),
                   "softmax is computed in float32");

    const std::optional<Shape>&query = node.input(0).shape, &value = node.input(2).shape;
    decline_unless(query && value && query->rank() == value->rank() && query->rank() >= 3,
                   "the shapes of Q and V are not declared");
    by_head_ = query->rank() == 4;
    fixed_ = read_attention(node, by_head_ ? nullptr : "q_num_heads");
    set_declared_sizes(query->back() / (by_head_ ? 1 : fixed_.heads),
                       value->back() / (by_head_ ? 1 : fixed_.kv_heads), fixed_, true);
    stage_ = static_cast<cuda::ScoreStage>(ranged_attribute(node, "qk_matmul_output_mode", 0, 0, 3));

    const auto window = [&](const char* name) {
      const int64_t keys = node.int_attribute(name).value_or(-1);
      require(keys >= -1, name, " must be -1 or more, got ", keys);
      return static_cast<int>(std::min<int64_t>(keys, cuda::kMaxAttentionLength - 1));
    };
    const int left = window("left_window_size"),
              right = flag(node, "is_causal") ? 0 : window("right_window_size");
    if (left >= 0) fixed_.scoring.window = left + 1;
    fixed_.scoring.causal = right >= 0, fixed_.scoring.ahead = std::max(right, 0);
  }

  void run(Context& context) override {
    cuda::Attention p = fixed_;
    const Tensor query = context.input(0), key = context.input(1), mask = context.input(3);
    require(query.shape.rank() == 3 + by_head_ && key.shape.rank() == 3 + by_head_, "Q and K must have ",
            3 + by_head_, " dimensions, got ", query.shape, " and ", key.shape);
    if (by_head_) {
      p.heads = limited(query.shape[1], 1, 1 << 16, "the number of heads");
      p.kv_heads = limited(key.shape[1], 1, p.heads, "the number of key heads");
      require(p.heads % p.kv_heads == 0, p.heads, " heads cannot share ", p.kv_heads, " of keys");
    }
    bind_batch(p, query.shape[0], query.shape[1 + by_head_]);
    bind_output(context, p, by_head_);
    Sources sources{Layout(p.batch, p.heads, p.tokens, p.head_size, by_head_).of(query, "Q")};
    bind_keys(context, p, sources);
    bind_history(context, p, 4, sources.keys);
    const cuda::Attention unpadded = p;
    bind_any_sources(sources, p, context);
    p.lengths.keys = static_cast<int64_t*>(data_of(context.input(6), "nonpad_kv_seqlen", {p.batch}));

    const cuda::Bias given = bind_bias(mask, "attn_mask", p, p.tokens);
    require(given.width <= p.present.capacity, "attn_mask is ", mask.shape, " but there are ",
            p.present.capacity, " keys");
    if (mask.type == DType::boolean) {
      join_mask({KeyMask::Kind::bools, mask.data, given.strides, -INFINITY}, given.width, p, context);
    } else {
      p.scoring.bias = given;
    }
    run_with_scores(p, unpadded, {.stage = stage_, .bias_is_mask = mask.type == DType::boolean},
                    libraries_.tf32, context);
  }

 private:
  Libraries& libraries_;
  cuda::ScoreStage stage_;
  bool by_head_;
  cuda::Attention fixed_;
};

}  // namespace

void add_dense_attention_operators(std::vector<Operator>& list) {
  list.push_back(with_libraries<MultiHeadAttention>({.domain = "com.microsoft",
                                                     .name = "MultiHeadAttention",
                                                     .host_inputs = {MultiHeadAttention::kPastLength}}));
  list.push_back(with_libraries<ProjectingAttention>({"com.microsoft", "Attention"}));
  list.push_back(with_libraries<StandardAttention>({"", "Attention", 23}));
}

}  // namespace spillway::ops
