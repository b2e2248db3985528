// Grouped-query attention over a key-value cache, in float16 or bfloat16.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime.h"

namespace spillway::cuda {

inline constexpr int kMaxHeadSize = 256;
inline constexpr int kMaxAttentionBatch = 65535;
inline constexpr int kMaxAttentionLength = 1 << 30;  // of a cache, a window, and tokens x heads

// The queries, keys or values of the new tokens.
struct Heads {
  const void* data;         // [batch, tokens, heads, head_size]
  int stride;               // elements from one token to the next
  const void* norm_weight;  // [head_size] of an RMS norm that precedes the rotation, or null
  float epsilon;
};

struct Rotary {
  const void *cos, *sin;     // [length, pairs]
  const int64_t* positions;  // [batch, tokens] with `stride` between entries; null for the place in the cache
  int64_t stride, length;
  int pairs;  // a multiple of 8; 0 for no rotation
  bool interleaved;
};

// Keys and values, each [batch, kv_heads, capacity, head_size].
struct Cache {
  void *keys, *values;
  int capacity;
};

struct Scoring {
  float scale;    // positive
  float softcap;  // 0 for none
  int window;     // the most keys that a query sees
  bool causal;
  bool has_sink;     // one more score in the softmax, with no value
  const void* sink;  // [heads], or null for zeros
};

// Appends the new keys and values to the cache, then attends. Tensors of `type` are aligned to 16 bytes.
struct Attention {
  DType type;
  int batch, tokens, heads, kv_heads;
  int head_size;  // a multiple of 8
  Heads query, key, value;
  Rotary rotary;
  Scoring scoring;
  Cache past, present;  // the same buffers, or `present` is no smaller and is filled from `past`
  // [batch]: each entry's length after this step, minus one. A length under `tokens` marks a first prompt
  // that is padded on the right.
  const int32_t* last;
  void* output;  // [batch, tokens, heads, head_size]
  Fault* fault;
};

int64_t workspace_bytes(const Attention& problem);  // at most a tile of output for each resident block
void attend(const Attention& problem, void* workspace, Stream stream);

}  // namespace spillway::cuda
