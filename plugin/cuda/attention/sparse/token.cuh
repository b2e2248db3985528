// What the kernels of a sparse attention share: their workspace, and a token's place in its sequence.
#pragma once

#include "cuda/attention/share.cuh"
#include "cuda/attention/sparse/attention.h"

namespace spillway::cuda {

// Each head is scaled to a largest element near 1, and its factor takes its products to scores.
struct ScaledQueries {
  void* data;
  float* factors;
};

struct SparseWork {
  DType type;                // of the products' operands
  ScaledQueries queries[2];  // for the cache, and for the auxiliary keys; they differ if it is quantized
  int32_t* findings;         // of the validation, for each token
  Partials partials;
};

// One of the tokens of the whole batch. A warp constructs it.
struct Token {
  const int index;
  const Sequence sequence;
  int own;            // its number among the sequence's new tokens
  bool fits, agrees;  // the lengths do; with `committed`

  __device__ Token(const SparseAttention& s, int token)
      : index(token),
        sequence(s.dense, s.dense.lengths.starts
                              ? find_entry(s.dense, [&](int, int start) { return start <= token; })
                              : token / s.dense.tokens) {
    own = token - (s.dense.lengths.starts ? sequence.first : sequence.entry * sequence.tokens);
    fits = own >= 0 && own < sequence.tokens && sequence.total - sequence.past == sequence.tokens;
    agrees = !s.committed || s.committed[sequence.entry * s.committed_stride] == sequence.past;
  }

  // If not, it is not stored and sees no key.
  __device__ bool live() const { return fits && agrees; }

  __device__ int64_t position(const Attention& p) const {
    return p.rotary.positions ? p.rotary.positions[sequence.entry * p.rotary.stride + own]
                              : sequence.past + own;
  }

  // In elements, or kUnmapped.
  __device__ int64_t offset_of(const Attention& p, int kv_head, unsigned place) const {
    if (!p.pages.table) return p.present.strides(sequence.entry, kv_head, place);
    const int page = p.pages.table[int64_t{sequence.entry} * p.pages.per_entry + place / p.pages.size];
    check_index(p, page, p.pages.count);
    return offset_in_pages(p, page, kv_head, place % p.pages.size);
  }
};

}  // namespace spillway::cuda
