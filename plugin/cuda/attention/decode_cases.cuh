// The usual cases of decoding. Each has a plain cache, heads that fill the tiles, and neither cap nor bias. A
// kernel for one has a third of the general one's instructions, and fetching those is much of a launch's
// time.
#pragma once

#include <bit>

#include "cuda/attention/attention.h"

namespace spillway::cuda {

// Those of a model's graph, of PagedAttention and of GroupQueryAttention; and all others.
enum class DecodeCase { mapped, paged, contiguous, any };

inline DecodeCase decode_case(const Attention& p, int dim) {
  using enum DecodeCase;
  const Lengths& lengths = p.lengths;
  const bool is_plain = p.quantization.type == CacheType::plain && !p.grouped.bits;
  const bool fills_tiles = p.head_size == dim && p.value_size == dim;
  if (!is_plain || !fills_tiles || p.scoring.bias.data || p.scoring.softcap > 0) return any;
  if (!p.pages.table)
    return lengths.last && !lengths.starts && !lengths.sliding && !lengths.settled ? contiguous : any;
  if (lengths.last || !lengths.starts) return any;
  if (!p.pages.mapped) return lengths.settled ? any : paged;
  return lengths.settled && !p.pages.slots && (p.rotary.by_token || p.rotary.pairs == 0) ? mapped : any;
}

// The same problem, in which the compiler can see what its case implies.
template <DecodeCase kCase>
__device__ __forceinline__ Attention settled_by(Attention p, int dim) {
  p.quantization = {}, p.grouped = {}, p.scoring.bias = {}, p.scoring.softcap = 0;
  p.head_size = p.value_size = dim;
  if constexpr (kCase == DecodeCase::contiguous) {
    p.pages = {};
    p.lengths = {.last = p.lengths.last, .valid = p.lengths.valid};
    __builtin_assume(p.lengths.last != nullptr);
  } else {
    p.pages.mapped = kCase == DecodeCase::mapped;
    p.lengths = {.starts = p.lengths.starts, .pasts = p.lengths.pasts, .settled = p.pages.mapped};
    __builtin_assume(p.pages.table != nullptr);
    __builtin_assume(p.lengths.starts != nullptr);
  }
  if constexpr (kCase == DecodeCase::mapped) {
    p.pages.slots = nullptr, p.pages.size = kPageTokens, p.rotary.by_token = true;
    p.pages.multiplier = 1, p.pages.shift = std::countr_zero(unsigned{kPageTokens});
  }
  return p;
}

}  // namespace spillway::cuda
