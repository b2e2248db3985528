// Heads whose size is no multiple of 8 attend in copies that are padded with zeros.
#pragma once

#include "ops/attention/sources.h"

namespace spillway::ops {

inline bool has_small_heads(const cuda::Attention& p) { return (p.head_size | p.value_size) % 8 != 0; }

// As bind_sources(), for a padded batch. It also gives `p` the padded sizes, and an output of its own.
void bind_padded_sources(const Sources& sources, cuda::Attention& p, Context& context);

// Copies the results to the output that the problem had before it was padded.
void unpad_output(const cuda::Attention& padded, const cuda::Attention& original, Context& context);

}  // namespace spillway::ops
