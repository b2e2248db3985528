// Chooses the keys of a sparse attention: tokens are pooled into entries, and each query keeps its best ones.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"
#include "problems/entries.h"

namespace spillway::cuda {

inline constexpr int kMaxEntries = 1 << 24, kMaxCompressRatio = 4096;

// The values of the operators' status outputs.
enum class SelectionStatus : int32_t { ok, invalid, overflow };

// Tokens that are in no entry yet. For `gated` pooling those of the last entry come first, if there is one.
struct PendingTokens {
  const void *past_keys, *past_gates;  // [batch, past_rows, width of a key]
  void *keys, *gates;                  // [batch, rows, width]; perhaps the same buffers
  int past_rows, rows;
};

struct Indexer {
  // QSA averages an entry's keys and selects tokens. CSA is gated: it weighs the keys of this entry and the
  // one before by a softmax, has weights for its heads, and selects entries.
  bool gated;
  int ratio;  // tokens in an entry
  int kept;   // entries
  float epsilon, scale;

  DType type;
  int batch, tokens;  // of all requests together
  int heads, head_size;
  const void *query, *key, *gate;
  int query_stride, key_stride;
  const void *query_norm, *key_norm;
  const void *bias, *head_weights;
  const int64_t* positions;

  struct Tables {
    const void *cos, *sin;
    int64_t length, request_stride;
    int width;
  } rotary;

  // [batch, capacity, head_size], appended to in place. With `pools_all` there are none: `pending` then has
  // every token's key, is appended to in place, and is pooled into the workspace by each call.
  void* entries;
  DType entry_type;
  int capacity;
  bool pools_all;
  Entries paged;  // if it has data, this says where each entry is
  PendingTokens pending;

  // A packed batch: [batch + 1], [batch], and the numbers of entries and pending tokens as [batch, 2].
  const int32_t *starts, *pasts, *past_lengths;
  int32_t* lengths;
  // Else requests are alike, and hold `held` entries, or tokens with `pools_all`; or `*held_on_device`.
  int held;
  const int32_t* held_on_device;
  const int64_t* mask;  // [batch, mask_width]: the tokens that count, with `pools_all`; or null
  int mask_width;

  struct Capture {
    void* output;  // [batch, slots, head_size], or null
    int slots;
    const int32_t *counts, *active;  // `active` may be null
  } capture;

  // Where there are `indices`, these are passed on and nothing is scored. With `holds` the state is not read.
  struct Reuse {
    const int32_t *indices, *counts, *status;
    bool holds;
  } reuse;

  int32_t* indices;  // [tokens, width]
  int width;
  int32_t *counts, *token_status;  // [tokens], or null
  int32_t* status;                 // [batch]; without it, a rejected request is a fault
  Fault* fault;
};

int64_t workspace_bytes(const Indexer& problem);
void select(const Indexer& problem, void* workspace, Stream stream);

void run(const SelectEntries& problem, const Scratch& scratch, Stream stream);

}  // namespace spillway::cuda
