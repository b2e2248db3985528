#include "ops/attention/sources.h"

#include <map>

#include "cuda/attention/staging.h"
#include "cuda/onnx/dense/float_attention.h"
#include "cuda/onnx/matmul.h"
#include "ops/onnx/dense/product.h"

namespace spillway::ops {

void* after(const void* data, int64_t elements, DType type) {
  return data ? static_cast<uint8_t*>(const_cast<void*>(data)) + elements * size_of(type) : nullptr;
}

int merged_width(const cuda::Attention& p) { return p.heads * (2 * p.head_size + p.value_size); }

Sources split_three(const void* data, const cuda::Attention& p, bool by_head) {
  const int64_t step = by_head ? p.head_size : p.heads * p.head_size;
  const auto strides_of = [&](int size) {
    return cuda::Strides::by_token(p.lengths.starts ? 0 : p.tokens, merged_width(p),
                                   by_head ? 3 * size : size);
  };
  const cuda::Strides strides = strides_of(p.head_size);
  return {{data, strides},
          {after(data, step, p.type), strides},
          {after(data, 2 * step, p.type), strides_of(p.value_size)},
          p.tokens};
}

void bind_projection_bias(const Tensor& bias, const cuda::Attention& p, Sources& sources) {
  const int64_t width = int64_t{p.heads} * p.head_size;
  sources.query.bias = data_of(bias, "bias", {merged_width(p)});
  sources.key.bias = after(bias.data, width, p.type),
  sources.value.bias = after(bias.data, 2 * width, p.type);
}

void set_declared_sizes(int64_t query_size, int64_t value_size, cuda::Attention& p, bool may_pad) {
  decline_unless(query_size > 0 && value_size > 0, "the head sizes are not declared");
  for (const int64_t size : {query_size, value_size}) check_head_size(may_pad ? round_up(size, 8) : size, p);
  p.head_size = static_cast<int>(query_size), p.value_size = static_cast<int>(value_size);
  const int larger = std::max(p.head_size, p.value_size);
  decline_unless(is_half(p.type) || larger <= cuda::kMaxFloatHeadSize, "in float32 the head size is at most ",
                 cuda::kMaxFloatHeadSize, ", got ", larger);
}

void read_projected_sizes(const Node& node, cuda::Attention& p, bool may_pad) {
  const int64_t columns = declared(node, 1, 1);
  const auto sizes =
      node.ints_attribute("qkv_hidden_sizes").value_or(std::vector(3, columns < 0 ? 0 : columns / 3));
  require(sizes.size() == 3 && sizes[0] == sizes[1],
          "qkv_hidden_sizes must be three sizes, the first two equal");
  for (const int64_t size : sizes)
    require(size >= 0 && size % p.heads == 0, "a hidden size of ", size, " does not divide into ", p.heads,
            " heads");
  set_declared_sizes(sizes[0] / p.heads, sizes[2] / p.heads, p, may_pad);
  require(columns < 0 || columns == merged_width(p), "weights must have ", merged_width(p), " columns, got ",
          columns);
}

Sources project(const cuda::Attention& p, Libraries& libraries, Context& context) {
  const Tensor input = context.input(0), bias = context.input(2);
  const int64_t rows = input.shape.product(0, input.shape.rank() - 1), depth = input.shape.back();
  const int columns = merged_width(p);
  Product product{
      {input.data, {}, {{rows, depth}}, {{depth, 1}}},
      {data_of(context.input(1), "weights", {depth, columns}), {}, {{depth, columns}}, {{columns, 1}}},
      context.scratch(Shape{rows, columns, size_of(p.type)}.elements()),
      p.type};
  Sources sources = split_three(product.output, p, false);
  // Where the library adds the bias, the heads need no copy.
  if (rows > cuda::kMaxFewDenseRows && cuda::Cublas::installed() && cuda::alignment_of(bias.data) == 16) {
    product.bias = data_of(bias, "bias", {columns});
  } else {
    bind_projection_bias(bias, p, sources);
  }
  multiply(product, libraries, context);
  return sources;
}

void bind_sources(const Sources& sources, cuda::Attention& p, Context& context) {
  const bool packed = p.lengths.starts;
  const int batch = packed ? 1 : p.batch, past = p.past.capacity;
  const int total = limited(int64_t{past} + sources.keys, 0, cuda::kMaxAttentionLength, "the number of keys");
  // Copies of one size are one launch.
  std::map<int, std::vector<cuda::HeadCopy>> copies;
  const auto scratch_for = [&](const cuda::Strides& strides) {
    return context.scratch(Shape{batch, strides.entry, size_of(p.type)}.elements());
  };

  const Source &query = sources.query, &key = sources.key, &value = sources.value;
  p.query = {query.data, query.strides};
  if (query.bias) {
    // They can wait in an output of their size, as each block reads its own first.
    const bool fits = p.value_size == p.head_size;
    cuda::Strides strides = fits ? p.output_strides : cuda::Strides::by_head(p.heads, p.tokens, p.head_size);
    void* const biased = fits ? p.output : scratch_for(strides);
    if (packed) strides.entry = 0;
    copies[p.head_size].push_back(
        {query.data, biased, query.strides, strides, query.bias, p.heads, p.tokens});
    p.query = {biased, strides};
  }

  if (!p.present.keys && !p.present.values && !key.bias && past == 0) {
    p.present = {const_cast<void*>(key.data), const_cast<void*>(value.data), total, key.strides};
    p.value_strides = value.strides;
  } else {
    const auto join = [&](const void* old, const Source& fresh, int size, void*& to) {
      cuda::Strides strides = cuda::Strides::by_head(p.kv_heads, total, size);
      if (!to) to = scratch_for(strides);
      if (packed) strides.entry = 0;
      copies[size].push_back(
          {old, to, cuda::Strides::by_head(p.kv_heads, past, size), strides, nullptr, p.kv_heads, past});
      copies[size].push_back({fresh.data, after(to, past * strides.token, p.type), fresh.strides, strides,
                              fresh.bias, p.kv_heads, sources.keys});
      return strides;
    };
    p.present.capacity = total;
    p.present.strides = join(p.past.keys, key, p.head_size, p.present.keys);
    p.value_strides = join(p.past.values, value, p.value_size, p.present.values);
  }
  for (const auto& [size, list] : copies)
    cuda::copy_heads(list, p.type, 8 * size_of(p.type), batch, size, context.stream());
}

}  // namespace spillway::ops
