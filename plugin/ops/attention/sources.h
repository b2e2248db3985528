// Queries, keys and values that are used as they come, apart from a projection's bias and a past.
#pragma once

#include "ops/attention/contract.h"
#include "ops/onnx/dense/libraries.h"

namespace spillway::ops {

struct Source {
  const void* data;
  cuda::Strides strides;
  const void* bias;  // [heads, head_size], or null
};

struct Sources {
  Source query, key, value;
  int keys;  // of an entry, without the past
};

// Null stays null.
void* after(const void* data, int64_t elements, DType type);

// From [batch, tokens, 3, heads, head_size], or with `by_head`, [batch, tokens, heads, 3, head_size].
Sources split_three(const void* data, const cuda::Attention& p, bool by_head);

// Gives each its third of `bias`.
void bind_projection_bias(const Tensor& bias, const cuda::Attention& p, Sources& sources);

// The head size of a merged projection to queries, keys and values, which declines unless it is the same for
// all.
int projected_head_size(const Node& node, const cuda::Attention& p);
// Multiplies input 0 by input 1 into scratch memory, with input 2 as the bias.
Sources project(const cuda::Attention& p, Libraries& libraries, Context& context);

// Sets the queries and `p.present`. Keys and values go behind `p.past` into `p.present` if it has buffers,
// into scratch memory if they must change, and else stay in place.
void bind_sources(const Sources& sources, cuda::Attention& p, Context& context);

// Declines unless the graph declares one supported size for queries and values.
void check_declared_sizes(int64_t query_size, int64_t value_size, const cuda::Attention& p);

}  // namespace spillway::ops
