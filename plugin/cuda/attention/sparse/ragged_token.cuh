// Finds a token's place in a ragged batch, from lengths that only the device sees.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "problems/entries.h"

namespace spillway::cuda {

// The last of `count` requests that starts no later than `token`.
__device__ __forceinline__ int request_of(const int32_t* starts, int count, int token) {
  int request = 0;
  for (int end = count; end - request > 1;) {
    const int middle = (request + end) / 2;
    (starts[middle] <= token ? request : end) = middle;
  }
  return request;
}

// Its sequence's new tokens begin at `first` in the batch, and have the positions [past, total).
class RaggedToken {
 public:
  __device__ RaggedToken(const RaggedBatch& batch, const int32_t* pasts, const Pages& pages, int token)
      : sequence(request_of(batch.starts, batch.sequences, token)), pages_(pages), fault_(batch.fault) {
    const int end = batch.starts[sequence + 1];
    first = batch.starts[sequence], past = pasts[sequence];
    fits = first >= 0 && first <= token && token < end && end <= batch.tokens && past >= 0 &&
           past <= pages.per_entry * kPageTokens - (end - first);
    if (!fits) report(fault_, Fault::sequence_length, past);
    position = fits ? past + token - first : 0, total = fits ? past + end - first : 0;
  }

  // For that position of the sequence. If not, it is a fault.
  __device__ bool has_page(int at) const {
    const int page = pages_.table[int64_t{sequence} * pages_.per_entry + at / kPageTokens];
    const bool valid = page >= 0 && page < pages_.count;
    if (!valid) report(fault_, Fault::index_out_of_range, page);
    return valid;
  }

  int sequence, first, past, total, position;
  bool fits;  // else a fault has been reported

 private:
  const Pages& pages_;
  Fault* fault_;
};

}  // namespace spillway::cuda
