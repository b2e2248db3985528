// Accepts the drafted tokens that a verifying step confirmed, and tells the host.
#pragma once

#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

inline constexpr int kMaxVerifiedRows = 8;
inline constexpr int kControlWords = 16, kContextWords = 2;

// Each output may be its input.
struct PrefixCommit {
  const int64_t* predicted;  // [requests, rows]
  const int64_t* fed;        // [requests, fed_stride]: the pending token, then the draft
  const int32_t* statuses;   // [status_count]
  const int64_t* control;    // [requests, kControlWords]
  const int64_t* context;    // [requests, kContextWords]
  const int64_t* prefixes;   // [requests, prefix_stride]: a context for each number of accepted tokens
  const int64_t* ring;       // its address, and its records for each request
  int32_t* cache_lengths;    // [requests], before the commit
  int64_t *new_control, *new_context;
  int requests, rows, expected_rows, fed_stride, prefix_stride, status_count;
};

void commit_prefix(const PrefixCommit& problem, Stream stream);

}  // namespace spillway::cuda
