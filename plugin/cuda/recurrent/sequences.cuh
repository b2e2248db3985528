// Finding a block's tokens, with offsets that only the device sees.
#pragma once

#include "cuda/recurrent/sequences.h"
#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {

struct TokenRange {
  int start, length;
};

// A sequence with invalid offsets is reported, and counts as empty.
__device__ __forceinline__ TokenRange tokens_of(const Sequences& all, int sequence) {
  if (!all.starts) return {sequence * all.length, all.length};
  const int start = all.starts[sequence], end = all.starts[sequence + 1];
  const bool good_start = sequence == 0 ? start == 0 : start >= 0 && start <= all.tokens;
  const bool good_end = sequence == all.count - 1 ? end == all.tokens : end >= start && end <= all.tokens;
  if (good_start && good_end) return {start, end - start};
  report(all.fault, Fault::sequence_length, good_start ? end : start);
  return {0, 0};
}

// A sequence's part in `Slots`.
struct Slot {
  int64_t origin = -1;  // of its floats; negative if it has none
  int replays = 0;
  bool tentative = false;

  __device__ Slot(const Slots& slots, int sequence) {
    if (!slots.data) return;
    const int index = slots.of_sequence[sequence];
    if (slots.tentative) {
      replays = min(unsigned(slots.replays[sequence]), unsigned{kMaxSpeculation});
      tentative = slots.tentative[sequence] > 0;
    }
    if (index >= 0 && index < slots.count) origin = index * slots.stride;
  }

  // Whether a sequence with so many tokens can run. One without a slot is reported, unless it is empty.
  __device__ bool serves(int length, Fault* fault) const {
    const bool fits = origin >= 0 && (!tentative || length <= kMaxSpeculation);
    if (!fits && length > 0) report(fault, Fault::sequence_length, length);
    return fits;
  }
};

// Each sequence is cut into pieces of `size` tokens. Their numbers ascend, with gaps, and follow from the
// sequence's own offset, so the host knows a bound and nobody sums lengths.
SPILLWAY_SHARED int first_piece(int sequence, int start, int size) { return start / size + sequence; }

inline int count_pieces(const Sequences& all, int size) { return first_piece(all.count, all.tokens, size); }

struct Piece {
  TokenRange sequence;
  int offset;  // within the sequence; at or past its end for a number in a gap
};

__device__ __forceinline__ Piece find_piece(const Sequences& all, int number, int size) {
  int low = 0;
  for (int high = all.count; high - low > 1;) {
    const int middle = (low + high) / 2, start = all.starts ? all.starts[middle] : middle * all.length;
    (first_piece(middle, start, size) <= number ? low : high) = middle;
  }
  const TokenRange range = tokens_of(all, low);
  return {range, max(number - first_piece(low, range.start, size), 0) * size};
}

}  // namespace spillway::cuda
