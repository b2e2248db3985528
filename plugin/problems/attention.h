// An attention, as the operators describe it to the kernels of either device.
#pragma once

#include "base/dtype.h"
#include "problems/fault.h"

namespace spillway::problems {

inline constexpr int kMaxHeadSize = 512, kMaxLatentSize = 576;  // the second, of latent queries and keys
inline constexpr int kMaxAttentionBatch = 65535;
inline constexpr int kMaxAttentionLength = 1 << 30;  // of a cache, a window, and tokens x heads

// In elements. Those of one head are contiguous.
struct Strides {
  int64_t entry, head, token;

  SPILLWAY_SHARED int64_t operator()(int e, int h, int t) const { return e * entry + h * head + t * token; }

  static Strides by_token(int64_t tokens, int64_t width, int64_t size) {
    return {tokens * width, size, width};
  }
  static Strides by_head(int64_t heads, int64_t tokens, int64_t size) {
    return {heads * tokens * size, tokens * size, size};
  }
};

// The queries, keys or values of the new tokens.
struct Heads {
  const void* data;
  Strides strides;
  const void* norm_weight;  // [head_size] of an RMS norm that precedes the rotation, or null
  float epsilon;
};

struct Rotary {
  const void *cos, *sin;  // [length, pairs]
  const int64_t*
      positions;  // [batch, tokens] with `stride` between entries; null for the place in the sequence
  int64_t stride, length;
  int pairs, offset;  // multiples of 8; no pairs for no rotation. It starts `offset` into the head.
  bool interleaved;
  bool by_token;  // the tables have a row for each token of a packed batch, in place of each position
};

struct Cache {
  void *keys, *values;
  int capacity;     // of an entry
  Strides strides;  // where there are pages, `entry` leads from one to the next
};

// An int4 is stored plus 8, the first of two in a byte's low bits.
enum class CacheType { plain, int8, int4, e4m3 };

struct Quantization {
  struct Scales {
    const float* data;  // [kv_heads, head_size], or one number
    bool by_channel;
  };

  CacheType type;
  int bits = 16;
  Scales keys, values;
};

// A *grouped* cache needs no calibration. Each 32 elements of a row have a float16 step and least value, and
// an element is least + code * step. A row is its codes, the first of two in a byte's low bits, then those
// pairs.
struct GroupedRows {
  static constexpr int kGroup = 32;

  int bits;  // of a code: 8 or 4; 0 where the cache is not grouped

  SPILLWAY_SHARED int code_offset(int column) const { return column * bits / 8; }
  SPILLWAY_SHARED int pair_offset(int size, int column) const {
    return code_offset(size) + column / kGroup * 4;
  }
  SPILLWAY_SHARED int bytes(int size) const { return round_up(pair_offset(size, size), 8); }
  SPILLWAY_SHARED int largest_code() const { return (1 << bits) - 1; }
};

// The size of page that the kernels have a short way for.
inline constexpr int kPageTokens = 64;

struct Pages {
  const int32_t*
      table;  // [batch, per_entry]; the keys of page -1 are not seen. Null for a cache without pages.
  const int32_t* slots;  // where each new token goes among all pages' places, or -1; null to follow the table
  int per_entry, size, count;
  bool mapped;  // pages have kPageTokens, and every key has one. A page outside the cache reads as zeros.
  uint32_t multiplier, shift;  // `attend` sets these, to divide by `size`
};

// How long each entry of the batch is. All are read and checked on the device. With none of them, every entry
// has `tokens` queries and a full cache.
struct Lengths {
  // [batch]: the length after this step, minus one. `valid` says how many of the tokens are not padding;
  // without it, a length under `tokens` marks a first prompt.
  const int32_t *last, *valid;
  // [batch + 1]: where each entry starts among `tokens`, which are then those of the whole batch. `pasts`
  // says how many keys each has before; without it, the keys are packed like the queries.
  const int32_t *starts, *pasts;
  const int64_t* keys;  // [batch]: the number of keys, of which the queries are the last
  int offset;           // else, the position of the first query
  int sliding;          // the capacity of a cache that drops what has left the window, or 0
  bool settled;         // no kernel of the same run writes the lengths, so they can be read early
};

// Is added to the scores after the cap. Keys past its width are not seen.
struct Bias {
  const void* data;
  Strides strides;
  int width;
};

struct Scoring {
  float scale;    // positive
  float softcap;  // 0 for none
  int window;     // the most keys that a query sees up to its own position
  bool causal;    // it then sees `ahead` keys past its own, else all
  int ahead;
  bool has_sink;     // one more score in the softmax, with no value
  const void* sink;  // [heads], or null for zeros
  Bias bias;
};

// Latent attention has one head of keys in a plain paged cache, and no values of their own: a value is the
// first `value_size` elements of its key. Its batch is packed, and its heads have no norm but the one below.
struct Latent {
  bool used;
  Heads rotating;  // the queries' columns from `rotary.offset` on; `query` has those that do not rotate
  const float* norm_weight;  // [value_size] of an RMS norm of that part of each new key, or null
};

// Appends the new keys and values, if there are any, to the cache, then attends. Tensors of `type` are
// aligned to 16 bytes, and so are the heads of a cache.
struct Attention {
  DType type;
  int batch, tokens, heads, kv_heads;
  int head_size;  // a multiple of 8
  Heads query, key, value;
  Rotary rotary;
  Scoring scoring;
  Lengths lengths;
  Cache past, present;  // the same buffers, or `present` is no smaller and is filled from `past`
  Quantization quantization;
  GroupedRows grouped;  // needs mapped pages, whose strides still count elements of `type`
  Pages pages;
  void* output;
  Strides output_strides;  // without gaps
  cuda::Fault* fault;      // on the GPU

  // The heads of the values and of the output; 0 for `head_size`. Another size needs latent attention, or a
  // plain cache without pages or new keys, whose values then have `value_strides`.
  int value_size;
  Strides value_strides;
  Latent latent;

  SPILLWAY_SHARED int size_of_head(bool values) const { return values ? value_size : head_size; }
  SPILLWAY_SHARED const Strides& cache_strides(bool values) const {
    return values && value_size != head_size ? value_strides : present.strides;
  }
};

}  // namespace spillway::problems
