// Queries, keys and values that are used as they come, apart from a projection's bias and a past.
#pragma once

#include "ops/attention/contract.h"
#include "ops/onnx/dense/libraries.h"

namespace spillway::ops {

struct Source {
  const void* data;
  cuda::Strides strides;
  const void* bias;  // [heads, its size], or null
};

struct Sources {
  Source query, key, value;
  int keys;  // of an entry, without the past
};

// Null stays null.
void* after(const void* data, int64_t elements, DType type);

// The columns of a token's queries, keys and values together.
int merged_width(const cuda::Attention& p);

// From [batch, tokens, merged width], or with `by_head`, [batch, tokens, heads, 3, head_size].
Sources split_three(const void* data, const cuda::Attention& p, bool by_head);

// Gives each its part of `bias`.
void bind_projection_bias(const Tensor& bias, const cuda::Attention& p, Sources& sources);

// Sets the head sizes, from a merged projection to queries, keys and values.
void read_projected_sizes(const Node& node, cuda::Attention& p, bool may_pad = false);
// Multiplies input 0 by input 1 into scratch memory, with input 2 as the bias.
Sources project(const cuda::Attention& p, Libraries& libraries, Context& context);

// Sets the queries and `p.present`. Keys and values go behind `p.past` into `p.present` if it has buffers,
// into scratch memory if they must change, and else stay in place.
void bind_sources(const Sources& sources, cuda::Attention& p, Context& context);

// Sets the head sizes. Declines unless the graph declares supported ones, or, if it `may_pad`, ones that
// small_heads.h can make so.
void set_declared_sizes(int64_t query_size, int64_t value_size, cuda::Attention& p, bool may_pad = false);

}  // namespace spillway::ops
