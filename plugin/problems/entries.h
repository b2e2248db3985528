// Sparse attention for a ragged batch. Neighbouring tokens are compressed into an entry, and a token sees
// either the entries themselves, or the tokens of those that an indexer selects.
#pragma once

#include "problems/attention.h"
#include "problems/recurrent.h"

namespace spillway::problems {

inline constexpr int kMaxIndexHeadSize = 256, kMaxIndexHeads = 1024, kMaxKeptEntries = 4096;
inline constexpr int kMaxEntryTokens = 1024;

// Every `ratio` tokens form an entry, which lies in the page of the last of them.
struct Entries {
  void* data;  // [pages.count, per_page(), size]; null for none
  Pages pages;
  int ratio, size;

  SPILLWAY_SHARED int per_page() const { return ceil_div(kPageTokens, ratio); }
  SPILLWAY_SHARED int capacity() const { return pages.per_entry * kPageTokens / ratio; }  // of a sequence
  SPILLWAY_SHARED unsigned row_of(unsigned entry) const { return last_token(entry) % kPageTokens / ratio; }

  // In elements, for an entry below the capacity. Where the table names no page, this is some other one.
  SPILLWAY_SHARED int64_t page_of(int sequence, unsigned entry) const {
    const unsigned page = pages.table[int64_t{sequence} * pages.per_entry + last_token(entry) / kPageTokens];
    return int64_t{page < unsigned(pages.count) ? page : 0} * per_page() * size;
  }
  SPILLWAY_SHARED int64_t offset(int sequence, unsigned entry) const {
    return page_of(sequence, entry) + row_of(entry) * size;
  }

 private:
  SPILLWAY_SHARED unsigned last_token(unsigned entry) const { return (entry + 1) * ratio - 1; }
};

// Makes the entries that the batch's tokens complete. Each column is the mean of their keys, weighed by the
// softmax of gate + bias where there are gates. Then comes an RMS norm, and a rotation.
//
// With `overlaps`, keys and gates have two halves. An entry takes the second half from its own tokens, and
// the first from those of the entry before.
//
// A slot holds the latest keys and gates, in a ring that goes by position. It is long enough that guessed
// tokens replace nothing that is still needed, so they need no recording.
struct Compress {
  RaggedBatch batch;
  const int32_t* pasts;  // [sequences]
  Slots slots;
  View key, gate;     // of width()
  const float* bias;  // [ratio, width()], with gates
  const float* norm;  // [size] or null
  Turn turn;          // by which the entry that a token completes is rotated
  Entries entries;
  int32_t* counts;  // [tokens]: how many entries are complete with each
  DType type;
  bool overlaps;
  bool for_scoring;  // a page's entries are then in an order of the device's choice
  float epsilon;

  SPILLWAY_SHARED int width() const { return entries.size << overlaps; }
  SPILLWAY_SHARED int reach() const { return entries.ratio << overlaps; }
  SPILLWAY_SHARED int ring_rows() const { return reach() + kMaxSpeculation; }
  SPILLWAY_SHARED int ring_pitch() const { return width() * (gate.data ? 2 : 1); }
  int64_t slot_floats() const { return int64_t{ring_rows()} * ring_pitch(); }
};

// One sequence of `Compress`, whose new tokens are at the positions [past, total).
template <class T>
struct CompressedSequence {
  const Compress& p;
  float* ring;
  int first_token, past, total;

  // A column of the entry that ends at the position `last`, before its norm.
  SPILLWAY_SHARED float pool(int last, int column) const {
    const int ratio = p.entries.ratio, own = last + 1 - ratio;
    float sum = 0, weights = 0, peak = -INFINITY;
    for (int i = p.overlaps && own > 0 ? -ratio : 0; i < ratio; ++i) {
      const int at = column + (p.overlaps && i >= 0 ? p.entries.size : 0);
      float weight = 1;
      if (p.gate.data) {
        const float logit = read(own + i, at, true) + p.bias[(i < 0 ? i + ratio : i) * p.width() + at];
        weight = expf(-fabsf(logit - peak));
        if (logit > peak) sum *= weight, weights *= weight, weight = 1, peak = logit;
      }
      sum += weight * read(own + i, at, false), weights += weight;
    }
    return sum / weights;
  }

  // Puts what an entry's column is made of into the ring. This must follow every `pool` of that column.
  SPILLWAY_SHARED void keep(int column) const {
    const int first = total - past > p.ring_rows() ? total - p.ring_rows() : past;
    for (int position = first; position < total; ++position) {
      for (int at = column; at < p.width(); at += p.entries.size) {
        kept(position, at, false) = read(position, at, false);
        if (p.gate.data) kept(position, at, true) = read(position, at, true);
      }
    }
  }

 private:
  SPILLWAY_SHARED float& kept(int position, int column, bool gate) const {
    return ring[position % p.ring_rows() * p.ring_pitch() + (gate ? p.width() : 0) + column];
  }

  SPILLWAY_SHARED float read(int position, int column, bool gate) const {
    if (position < past) return kept(position, column, gate);
    const View& view = gate ? p.gate : p.key;
    return static_cast<const T*>(view.data)[view(first_token + position - past, 0) + column];
  }
};

// What each token sees: distinct places in its own sequence, none of them after its own.
struct Selection {
  int32_t *indices, *counts;  // [tokens, width] and [tokens]; null where a token sees all
  int width;
  // If there are any, the places are among these, and a token sees its window of keys as well. An entry is
  // both key and value. Without indices, the first `counts` of them are meant.
  Entries entries;
};

// A query scores each entry that is complete at its position, by the sum over its heads of
// weight * max(head . entry, 0), and selects the `kept` best.
struct SelectEntries {
  RaggedBatch batch;
  const int32_t* pasts;  // [sequences]
  View query;
  View weights;            // [tokens, heads], or none for ones
  const void* query_norm;  // [size] or null
  Turn turn;
  Entries entries;  // made for scoring; their ratio divides kPageTokens
  Selection selection;
  DType type;
  int heads, kept;
  bool lists_tokens;  // those of the best entries, and those that are in no entry yet
  float epsilon;
};

}  // namespace spillway::problems
