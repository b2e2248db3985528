// The usual cases of decoding, none of which has a cap or a bias. A kernel for one has a third of the general
// kernel's instructions, and fetching those is much of a launch's time.
#pragma once

#include <bit>

#include "cuda/attention/attention.h"

namespace spillway::cuda {

enum class DecodeCase {
  mapped,      // a model's graph
  grouped,     // the same with a quantized cache
  paged,       // PagedAttention
  contiguous,  // GroupQueryAttention
  int8,        // the same with such a cache
  any,
};

inline DecodeCase decode_case(const Attention& p) {
  using enum DecodeCase;
  const Lengths& lengths = p.lengths;
  const bool is_plain = p.quantization.type == CacheType::plain;
  if (p.scoring.bias.data || p.scoring.softcap > 0) return any;
  if (!p.pages.table) {
    if (!lengths.last || lengths.starts || lengths.sliding || lengths.settled) return any;
    return is_plain ? contiguous : p.quantization.type == CacheType::int8 ? int8 : any;
  }
  if (!is_plain || lengths.last || !lengths.starts || lengths.settled != p.pages.mapped) return any;
  if (!p.pages.mapped) return paged;
  if (p.pages.slots || (p.rotary.pairs > 0 && !p.rotary.by_token)) return any;
  return p.grouped.bits ? grouped : mapped;
}

// The same problem, in which the compiler can see what its case implies.
template <DecodeCase kCase>
__device__ __forceinline__ Attention settled_by(Attention p) {
  using enum DecodeCase;
  p.scoring.bias = {}, p.scoring.softcap = 0;
  p.quantization.type = kCase == int8 ? CacheType::int8 : CacheType::plain;
  p.quantization.bits = kCase == int8 ? 8 : 16;
  if constexpr (kCase == grouped) {
    __builtin_assume(p.grouped.bits != 0);
  } else {
    p.grouped = {};
  }
  if constexpr (kCase == contiguous || kCase == int8) {
    p.pages = {};
    p.lengths = {.last = p.lengths.last, .valid = p.lengths.valid};
    __builtin_assume(p.lengths.last != nullptr);
  } else {
    p.pages.mapped = kCase != paged;
    p.lengths = {.starts = p.lengths.starts, .pasts = p.lengths.pasts, .settled = p.pages.mapped};
    __builtin_assume(p.pages.table != nullptr);
    __builtin_assume(p.lengths.starts != nullptr);
  }
  if constexpr (kCase == mapped || kCase == grouped) {
    p.pages.slots = nullptr, p.pages.size = kPageTokens, p.rotary.by_token = true;
    p.pages.multiplier = 1, p.pages.shift = std::countr_zero(unsigned{kPageTokens});
  }
  return p;
}

}  // namespace spillway::cuda
