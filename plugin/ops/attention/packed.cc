// Attention over a batch without padding, and the operators that remove and restore that padding.
#include <algorithm>

#include "cuda/attention/staging.h"
#include "ops/attention/sources.h"

namespace spillway::ops {
namespace {

// token_offset gives only the padded shape. The offsets that count come after it, and then the bias.
class Packed : public Kernel {
 protected:
  Packed(const Node& node, int offsets_input) : fixed_(read_attention(node)), offsets_input_(offsets_input) {}

  cuda::Attention bind_batch(Context& context) const {
    cuda::Attention p = fixed_;
    const Shape padded = context.input(offsets_input_).shape, first = context.input(0).shape;
    require(padded.rank() == 2, "token_offset must be [batch, tokens], got ", padded);
    require(first.rank() >= 2 && first[0] <= padded.elements(), "the input is ", first,
            " but token_offset is ", padded);
    p.batch = limited(padded[0], 0, cuda::kMaxAttentionBatch, "the batch size");
    p.tokens = limited(first[0], 0, cuda::kMaxAttentionLength / p.heads, "the number of tokens");
    p.lengths.starts = static_cast<int32_t*>(
        data_of(context.input(offsets_input_ + 1), "cumulative_sequence_length", {p.batch + 1}));
    p.scoring.bias = bind_bias(context.input(offsets_input_ + 2), "attention_bias", p, padded[1]);
    require(!p.scoring.bias.data || p.scoring.bias.width == padded[1], "attention_bias must span ", padded[1],
            " keys, got ", p.scoring.bias.width);
    p.output = context.output(0, {p.tokens, p.heads * p.value_size}).data;
    p.output_strides = cuda::Strides::by_token(0, p.heads * p.value_size, p.value_size);
    return p;
  }

  void finish(const Sources& sources, cuda::Attention& p, Context& context) const {
    bind_sources(sources, p, context);
    p.present.capacity =
        static_cast<int>(std::min<int64_t>(p.tokens, context.input(offsets_input_).shape[1]));
    run_attention(p, context);
  }

  cuda::Attention fixed_;

 private:
  int offsets_input_;
};

class PackedAttention : public Packed {
 public:
  PackedAttention(const Node& node, Libraries& libraries) : Packed(node, 3), libraries_(libraries) {
    decline_extensions(node, 6, 1, {"num_heads", "qkv_hidden_sizes", "scale"});
    check_types(node, is_half, {1, 2, 5});
    libraries.check_product(node, true);
    read_projected_sizes(node, fixed_);
  }

  void run(Context& context) override {
    cuda::Attention p = bind_batch(context);
    require(context.input(0).shape.rank() == 2, "input must be [tokens, width], got ",
            context.input(0).shape);
    finish(project(p, libraries_, context), p, context);
  }

 private:
  Libraries& libraries_;
};

// Without padding, nothing takes mask_filter_value.
class PackedMultiHeadAttention : public Packed {
 public:
  explicit PackedMultiHeadAttention(const Node& node) : Packed(node, 4) {
    decline_extensions(node, 7, 1, {"mask_filter_value", "num_heads", "scale"});
    check_types(node, is_half, {1, 2, 3, 6});
    require_pairs(node, {1});
    const int64_t size = node.input(1) ? declared(node, 0, 1) / fixed_.heads : declared(node, 0, 3);
    set_declared_sizes(size, node.input(2) ? declared(node, 2, 1) / fixed_.heads : size, fixed_);
  }

  void run(Context& context) override {
    cuda::Attention p = bind_batch(context);
    const auto source = [&](int input, const char* name) {
      const int size = p.size_of_head(input == 2), width = p.heads * size;
      return Source{data_of(context.input(input), name, {p.tokens, width}),
                    cuda::Strides::by_token(0, width, size)};
    };
    Sources sources =
        context.input(1)
            ? Sources{source(0, "query"), source(1, "key"), source(2, "value"), p.tokens}
            : split_three(data_of(context.input(0), "query", {p.tokens, p.heads, 3, p.head_size}), p, true);
    bind_projection_bias(context.input(3), p, sources);
    finish(sources, p, context);
  }
};

// The counts decide the output's shape, so they and what follows from them live on the host.
class RemovePadding : public Kernel {
 public:
  explicit RemovePadding(const Node& node) { check_types(node, is_float); }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    require(input.shape.rank() == 3, "input must have 3 dimensions, got ", input.shape);
    const int64_t batch = input.shape[0], length = input.shape[1],
                  row_bytes = input.shape[2] * size_of(input.type);
    narrow<int>(batch * length, "the number of tokens");
    const auto* counts = static_cast<int32_t*>(data_of(context.input(1), "sequence_token_count", {batch}));
    int32_t *starts = context.output(2, {batch + 1}).as<int32_t>(),
            &longest = *context.output(3, {1}).as<int32_t>();
    starts[0] = longest = 0;
    for (int64_t entry = 0; entry < batch; ++entry) {
      starts[entry + 1] =
          starts[entry] + limited(counts[entry], 0, static_cast<int>(length), "a sequence's token count");
      longest = std::max(longest, counts[entry]);
    }
    const Tensor output = context.output(0, {starts[batch], input.shape[2]});
    int32_t *real = context.output(1, {batch, length}).as<int32_t>(), *padding = real + starts[batch];
    for (int64_t entry = 0; entry < batch; ++entry) {
      for (int64_t token = 0; token < length; ++token)
        *(token < counts[entry] ? real++ : padding++) = static_cast<int32_t>(entry * length + token);
      cuda::copy(output.as<uint8_t>() + starts[entry] * row_bytes,
                 input.as<uint8_t>() + entry * length * row_bytes, counts[entry] * row_bytes,
                 context.stream());
    }
  }
};

class RestorePadding : public Kernel {
 public:
  explicit RestorePadding(const Node& node) { check_types(node, is_float); }

  void run(Context& context) override {
    const Tensor input = context.input(0), offsets = context.input(1);
    require(
        input.shape.rank() == 2 && offsets.shape.rank() == 2 && input.shape[0] <= offsets.shape.elements(),
        "input must be [tokens, width] and token_offset [batch, length] with as many, got ", input.shape,
        " and ", offsets.shape);
    const int padded = narrow<int>(offsets.shape.elements(), "the number of tokens");
    const Tensor output = context.output(0, {offsets.shape[0], offsets.shape[1], input.shape[1]});
    cuda::scatter_rows(input.data, offsets.as<int32_t>(), static_cast<int>(input.shape[0]), output.data,
                       padded, input.shape[1] * size_of(input.type), context.fault(), context.stream());
  }
};

}  // namespace

void add_packed_attention_operators(std::vector<Operator>& list) {
  list.push_back(with_libraries<PackedAttention>({"com.microsoft", "PackedAttention"}));
  list.push_back(with_kernel<PackedMultiHeadAttention>({"com.microsoft", "PackedMultiHeadAttention"}));
  list.push_back(with_kernel<RemovePadding>(
      {.domain = "com.microsoft", .name = "RemovePadding", .host_inputs = {1}, .host_outputs = {1, 2, 3}}));
  list.push_back(with_kernel<RestorePadding>({"com.microsoft", "RestorePadding"}));
}

}  // namespace spillway::ops
