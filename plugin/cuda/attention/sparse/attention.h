// Attention in which each token has its own list of keys.
#pragma once

#include "cuda/attention/attention.h"
#include "problems/entries.h"

namespace spillway::cuda {

// Keys and values beside the cache, which are only read.
struct Auxiliary {
  const void *keys, *values;  // perhaps the same
  Strides strides;
  int capacity;
  const int32_t* lengths;  // [batch]; null where all are full
  Entries paged;           // if it has data, this says where each is, in place of the strides
};

struct SparseAttention {
  // `type` is that of the queries and keys, and `scoring.window` is the local window. `past` is not copied.
  // Without new values, the cache's keys must be its values.
  Attention dense;
  DType value_type, cache_type;  // of the new values, and of the cache as it is stored
  DType table_type;              // of the output, the norms, the rotary tables, the sink and `auxiliary`

  // [all tokens, width] and [all tokens]. Without `validates`, null means in order, and none.
  const int32_t *indices, *counts;
  int width;
  bool local;              // the keys of the window count too
  bool selects_auxiliary;  // or else from the cache
  Auxiliary auxiliary;

  // With `validates`, an index that does not fit gives a status, or a fault where there is no `status`. It is
  // skipped in any case.
  bool validates;
  int32_t* status;
  const int32_t* committed;  // what each entry's length before the step must be, or null
  int committed_stride;
};

int64_t workspace_bytes(const SparseAttention& problem);
void attend(const SparseAttention& problem, void* workspace, Stream stream);

}  // namespace spillway::cuda
