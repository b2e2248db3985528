#include "ops/attention/sources.h"

#include "cuda/attention/staging.h"
#include "cuda/onnx/dense/float_attention.h"
#include "cuda/onnx/matmul.h"
#include "ops/onnx/dense/product.h"

namespace spillway::ops {

void* after(const void* data, int64_t elements, DType type) {
  return data ? static_cast<uint8_t*>(const_cast<void*>(data)) + elements * size_of(type) : nullptr;
}

Sources split_three(const void* data, const cuda::Attention& p, bool by_head) {
  const int64_t width = int64_t{p.heads} * p.head_size, step = by_head ? p.head_size : width;
  const auto strides = cuda::Strides::by_token(p.lengths.starts ? 0 : p.tokens, 3 * width,
                                               by_head ? 3 * p.head_size : p.head_size);
  return {{data, strides},
          {after(data, step, p.type), strides},
          {after(data, 2 * step, p.type), strides},
          p.tokens};
}

void bind_projection_bias(const Tensor& bias, const cuda::Attention& p, Sources& sources) {
  const int64_t width = int64_t{p.heads} * p.head_size;
  sources.query.bias = data_of(bias, "bias", {3 * width});
  sources.key.bias = after(bias.data, width, p.type),
  sources.value.bias = after(bias.data, 2 * width, p.type);
}

void check_declared_sizes(int64_t query_size, int64_t value_size, const cuda::Attention& p) {
  decline_unless(query_size > 0 && value_size > 0, "the head sizes are not declared");
  decline_unless(query_size == value_size, "queries have heads of ", query_size, " but values of ",
                 value_size);
  check_head_size(query_size, p);
  decline_unless(is_half(p.type) || query_size <= cuda::kMaxFloatHeadSize,
                 "in float32 the head size is at most ", cuda::kMaxFloatHeadSize, ", got ", query_size);
}

int projected_head_size(const Node& node, const cuda::Attention& p) {
  const int64_t columns = declared(node, 1, 1);
  const auto sizes =
      node.ints_attribute("qkv_hidden_sizes").value_or(std::vector(3, columns < 0 ? 0 : columns / 3));
  require(sizes.size() == 3 && sizes[0] == sizes[1],
          "qkv_hidden_sizes must be three sizes, the first two equal");
  for (const int64_t size : sizes)
    require(size >= 0 && size % p.heads == 0, "a hidden size of ", size, " does not divide into ", p.heads,
            " heads");
  check_declared_sizes(sizes[0] / p.heads, sizes[2] / p.heads, p);
  require(columns < 0 || columns == 3 * sizes[0], "weights must have ", 3 * sizes[0], " columns, got ",
          columns);
  return static_cast<int>(sizes[0] / p.heads);
}

Sources project(const cuda::Attention& p, Libraries& libraries, Context& context) {
  const Tensor input = context.input(0), bias = context.input(2);
  const int64_t rows = input.shape.product(0, input.shape.rank() - 1), depth = input.shape.back();
  const int columns = 3 * p.heads * p.head_size;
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
  std::vector<cuda::HeadCopy> copies;

  const Source &query = sources.query, &key = sources.key, &value = sources.value;
  p.query = {query.data, query.strides};
  if (query.bias) {  // they can wait in the output, as each block reads its own first
    copies.push_back({query.data, p.output, query.strides, p.output_strides, query.bias, p.heads, p.tokens});
    p.query = {p.output, p.output_strides};
  }

  if (!p.present.keys && !p.present.values && !key.bias && past == 0) {
    p.present = {const_cast<void*>(key.data), const_cast<void*>(value.data), total, key.strides};
  } else {
    p.present.capacity = total, p.present.strides = cuda::Strides::by_head(p.kv_heads, total, p.head_size);
    const auto join = [&](const void* old, const Source& fresh, void*& to) {
      const cuda::Strides& strides = p.present.strides;
      if (!to) to = context.scratch(Shape{batch, strides.entry, size_of(p.type)}.elements());
      copies.push_back({old, to, cuda::Strides::by_head(p.kv_heads, past, p.head_size), strides, nullptr,
                        p.kv_heads, past});
      copies.push_back({fresh.data, after(to, past * strides.token, p.type), fresh.strides, strides,
                        fresh.bias, p.kv_heads, sources.keys});
    };
    join(p.past.keys, key, p.present.keys), join(p.past.values, value, p.present.values);
    if (packed) p.present.strides.entry = 0;
  }
  cuda::copy_heads(copies, p.type, 8 * size_of(p.type), batch, p.head_size, context.stream());
}

}  // namespace spillway::ops
