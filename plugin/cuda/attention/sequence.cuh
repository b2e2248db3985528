// One entry of the batch, as its lengths on the device describe it.
#pragma once

#include "cuda/attention/attention.h"
#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {

struct KeyRange {
  int begin, end;
};

// How many of `length` tokens a sliding cache holds. When it is full, it drops all that it can at once.
__device__ __forceinline__ int resident_tokens(const Attention& p, int length) {
  const int capacity = p.lengths.sliding, batch = capacity - p.scoring.window + 1;
  return length <= capacity ? length : capacity - (batch - 1) + (length - capacity - 1) % batch;
}

// Its new tokens take the places [past, total) of the cache; any others are padding. Lengths that do not fit
// give a sequence without keys. They are read from L2, so that reading them early leaves no stale copy.
struct Sequence {
  int entry, tokens;
  int first = 0;  // of its tokens, among those of a packed batch
  int past = 0, total = 0;
  int dropped = 0;  // from a sliding cache
  bool fits = true;
  int64_t culprit = 0;  // where it does not

  __device__ Sequence(const Attention& p, int index) : entry(index), tokens(p.tokens) {
    if (p.lengths.last) {
      read_last(p);
    } else if (p.lengths.starts) {
      read_starts(p);
    } else if (p.lengths.keys) {
      const int64_t keys = __ldcg(p.lengths.keys + entry);
      if (within(keys, 0, p.present.capacity)) total = keys, past = total - tokens;
    } else {
      total = p.present.capacity, past = p.lengths.offset;
    }
  }

  __device__ void report_misfit(const Attention& p) const {
    if (!fits) report(p.fault, Fault::sequence_length, culprit);
  }

  __device__ KeyRange visible(const Scoring& scoring, int token) const {
    const int own = past + token + 1;
    const int end = scoring.causal && scoring.ahead < total - own ? max(own + scoring.ahead, 0) : total;
    return {min(max(max(own, 0) - scoring.window, 0), end), end};
  }

 private:
  __device__ bool within(int64_t value, int least, int most) {
    if (fits && (value < least || value > most)) fits = false, culprit = value;
    return fits;
  }

  __device__ void read_last(const Attention& p) {
    const Lengths& given = p.lengths;
    const int last = __ldcg(given.last + entry), valid = given.valid ? __ldcg(given.valid + entry) : 0;
    const int longest = given.sliding ? kMaxAttentionLength : p.present.capacity;
    if (!within(last, 0, (p.scoring.bias.data ? min(longest, p.scoring.bias.width) : longest) - 1)) return;
    const int most = min(tokens, last + 1), fresh = given.valid ? valid : most, before = last + 1 - fresh;
    if (!within(fresh, 0, most) || (!given.sliding && !within(last, 0, p.past.capacity + (fresh - 1))))
      return;
    past = given.sliding ? resident_tokens(p, before) : before;
    dropped = before - past, total = past + fresh;
  }

  __device__ void read_starts(const Attention& p) {
    const Lengths& given = p.lengths;
    const int start = __ldcg(given.starts + entry), end = __ldcg(given.starts + entry + 1);
    const int before = given.pasts ? __ldcg(given.pasts + entry) : 0;
    tokens = 0;
    if (!within(start, 0, entry == 0 ? 0 : p.tokens) || !within(end, start, p.tokens)) return;
    first = start, tokens = end - start;
    if (within(tokens, 0, p.present.capacity) && within(before, 0, p.present.capacity - tokens))
      past = before, total = before + tokens;
  }
};

}  // namespace spillway::cuda
