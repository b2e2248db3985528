#include "ops/attention/small_heads.h"

#include <cmath>

#include "ops/onnx/standard/contract.h"

namespace spillway::ops {
namespace {

// [batch, heads, tokens, size]
Window heads_at(const void* data, DType type, const Shape& shape, const cuda::Strides& strides) {
  Window window({const_cast<void*>(data), type, shape});
  window.strides = {strides.entry, strides.head, strides.token, 1};
  return window;
}

// `past` and `present` are dense, or null.
Tensor pad(const cuda::Attention& p, const Source& source, int heads, int tokens, int size, const void* past,
           int held, void* present, Context& context) {
  const Tensor padded =
      scratch_tensor(context, p.type, {p.batch, heads, int64_t{held} + tokens, round_up(size, 8)});
  cuda::clear(padded.data, padded.bytes(), context.stream());
  const auto part = [&](int first, int count) {
    return Window(padded).slice(2, first, count).slice(3, 0, size);
  };
  const auto dense = [&](const void* data, int count) {
    return Window({const_cast<void*>(data), p.type, {p.batch, heads, count, size}});
  };

  Window fresh = heads_at(source.data, p.type, {p.batch, heads, tokens, size}, source.strides);
  if (source.bias) {
    const Tensor sum = scratch_tensor(context, p.type, fresh.tensor.shape);
    const Window bias({const_cast<void*>(source.bias), p.type, {heads, 1, size}});
    map(context, cuda::Formula::Add, sum, std::array{fresh, bias});
    fresh = sum;
  }
  copy(context, part(0, held), dense(past, held));
  copy(context, part(held, tokens), fresh);
  if (present) copy(context, dense(present, held + tokens), part(0, held + tokens));
  return padded;
}

cuda::Strides strides_of(const Tensor& tensor) {
  return cuda::Strides::by_head(tensor.shape[1], tensor.shape[2], tensor.shape[3]);
}

}  // namespace

void bind_padded_sources(const Sources& sources, cuda::Attention& p, Context& context) {
  const int held = p.past.capacity;
  const int total = limited(int64_t{held} + sources.keys, 0, cuda::kMaxAttentionLength, "the number of keys");
  const Tensor query = pad(p, sources.query, p.heads, p.tokens, p.head_size, nullptr, 0, nullptr, context);
  const Tensor key =
      pad(p, sources.key, p.kv_heads, sources.keys, p.head_size, p.past.keys, held, p.present.keys, context);
  const Tensor value = pad(p, sources.value, p.kv_heads, sources.keys, p.value_size, p.past.values, held,
                           p.present.values, context);
  if (p.scoring.scale == 0) p.scoring.scale = 1 / std::sqrt(static_cast<float>(p.head_size));
  p.head_size = round_up(p.head_size, 8), p.value_size = round_up(p.value_size, 8);
  p.query = {query.data, strides_of(query)};
  p.present = {key.data, value.data, total, strides_of(key)};
  p.value_strides = strides_of(value);
  const Tensor output = scratch_tensor(context, p.type, {p.batch, p.heads, p.tokens, p.value_size});
  p.output = output.data, p.output_strides = strides_of(output);
}

void unpad_output(const cuda::Attention& padded, const cuda::Attention& original, Context& context) {
  const Shape shape{original.batch, original.heads, original.tokens, original.value_size};
  copy(context, heads_at(original.output, original.type, shape, original.output_strides),
       heads_at(padded.output, padded.type, shape, padded.output_strides));
}

}  // namespace spillway::ops
