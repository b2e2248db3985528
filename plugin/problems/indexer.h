// Chooses the keys of a sparse attention, for a ragged batch with a paged cache.
#pragma once

#include "problems/attention.h"
#include "problems/recurrent.h"

namespace spillway::problems {

inline constexpr int kMaxIndexHeadSize = 256, kMaxIndexHeads = 1024, kMaxKeptEntries = 4096;

// The keys that each token sees: distinct places in its own sequence, none of them after its own.
struct Selection {
  int32_t *indices, *counts;  // [tokens, width] and [tokens]; null where a token sees all
  int width;
};

// Every `ratio` tokens form an entry: the mean of their keys, normalized, and rotated to the first one's
// position. A query scores each whole entry up to its own position, by the sum over its heads of
// max(head . entry, 0). It selects the tokens of the `kept` best, and those that are in no entry yet.
//
// A page holds the keys of its tokens, and then its entries in an order of the device's choice. The keys
// stay, so a sequence can be cut back to any length.
struct PagedIndexer {
  RaggedBatch batch;
  const int32_t* pasts;  // [sequences]
  View query, key;
  const void *query_norm, *key_norm;  // [head_size]
  // [2, tokens, pairs]: the cosines and sines for each token, and for the position ratio - 1 before it.
  const void *rotations, *entry_rotations;
  void* pool;  // [pages.count, page_elements()]
  Pages pages;
  Selection selection;  // without indices, the keys are only stored
  DType type;
  int heads, head_size, pairs;
  int ratio, kept;  // the first divides kPageTokens
  float epsilon;

  SPILLWAY_SHARED int page_entries() const { return kPageTokens / ratio; }
  SPILLWAY_SHARED int64_t page_elements() const { return int64_t{kPageTokens + page_entries()} * head_size; }
};

}  // namespace spillway::problems
