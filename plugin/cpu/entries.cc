// For scoring, a page's entries are stored transposed, [head size, entries], so that each lane scores one of
// them.
#include "cpu/entries.h"

#include <numeric>
#include <vector>

#include "base/error.h"
#include "cpu/attention.h"
#include "cpu/kernels.h"
#include "cpu/recurrent.h"
#include "cpu/rows.h"
#include "cpu/split.h"

namespace spillway::cpu {
namespace {

constexpr int kBlockRows = 64;  // heads of neighbouring tokens, which read the entries together

template <class Problem>
std::vector<BatchEntry> read_batch(const Problem& p) {
  std::vector<BatchEntry> sequences;
  for (int index = 0; index < p.batch.sequences; ++index) {
    const BatchEntry sequence = read_paged_entry(p.batch.starts, p.pasts, p.batch.tokens, p.entries.pages,
                                                 kMaxAttentionLength, index);
    if (sequence.tokens > 0) sequences.push_back(sequence);
  }
  return sequences;
}

void rotate(const Turn& turn, int64_t token, float* head) {
  const float* const cosines = floats(turn.table) + token * turn.pairs;
  cpu::rotate(cosines, cosines + int64_t{turn.tokens} * turn.pairs, turn.pairs, turn.interleaved,
              head + turn.offset);
}

void close_entry(const CompressedSequence<float>& text, int sequence, int index) {
  const Compress& p = text.p;
  const Entries& entries = p.entries;
  const int last = (index + 1) * entries.ratio - 1;
  float entry[kMaxHeadSize];
  for (int i = 0; i < entries.size; ++i) entry[i] = text.pool(last, i);
  if (p.norm) normalize(entry, p.norm, entries.size, p.epsilon, entry);
  rotate(p.turn, text.first_token + last - text.past, entry);
  float* const page = static_cast<float*>(entries.data) + entries.page_of(sequence, index);
  const int row = entries.row_of(index);
  for (int i = 0; i < entries.size; ++i)
    page[p.for_scoring ? i * entries.per_page() + row : row * entries.size + i] = entry[i];
}

class Selector {
 public:
  Selector(const SelectEntries& problem, const BatchEntry& sequence)
      : p_(problem), sequence_(sequence), ratio_(problem.entries.ratio), size_(problem.entries.size) {}

  void select(Parallel& parallel) const {
    const int block = std::max(kBlockRows / p_.heads, 1);
    std::vector<float> scores;
    for (int first = sequence_.past; first < sequence_.total; first += block) {
      const int count = std::min(block, sequence_.total - first), entries = (first + count) / ratio_;
      const int pages = entries > p_.kept ? ceil_div(entries, p_.entries.per_page()) : 0;
      const int64_t pitch = int64_t{pages} * p_.entries.per_page();
      scores.resize(count * pitch);
      if (pages > 0) score(first, count, pages, scores.data(), parallel);
      for_each_row(parallel, count, 16 * pitch + p_.selection.width,
                   [&](int64_t i) { choose(first + static_cast<int>(i), scores.data() + i * pitch); });
    }
  }

 private:
  int64_t token_at(int position) const { return sequence_.first_token + position - sequence_.past; }

  void prepare(int position, int head, float* to) const {
    std::copy_n(floats(p_.query.data) + p_.query(token_at(position), head), size_, to);
    if (p_.query_norm) normalize(to, floats(p_.query_norm), size_, p_.epsilon, to);
    rotate(p_.turn, token_at(position), to);
  }

  float weight_of(int position, int head) const {
    return p_.weights.data ? floats(p_.weights.data)[p_.weights(token_at(position), 0) + head] : 1;
  }

  // `scores` is [count, the entries of `pages`]. Those of entries that do not exist yet mean nothing.
  void score(int first, int count, int pages, float* scores, Parallel& parallel) const {
    const int rows = count * p_.heads, width = p_.entries.per_page();
    std::vector<float> queries(static_cast<size_t>(rows) * size_);
    for (int row = 0; row < rows; ++row)
      prepare(first + row / p_.heads, row % p_.heads, queries.data() + row * size_);
    std::fill_n(scores, int64_t{count} * pages * width, 0.f);
    const Kernels& isa = kernels();
    for_each_row(parallel, pages, int64_t{4 + rows} * width * size_ / 4, [&](int64_t page) {
      for (int done = 0; done < rows; done += kBlockRows) {
        const int more = std::min(kBlockRows, rows - done);
        float products[kBlockRows * kPageTokens];
        isa.multiply_add(
            {{queries.data() + done * size_, size_},
             {floats(p_.entries.data) + p_.entries.page_of(sequence_.index, static_cast<int>(page) * width),
              width},
             products,
             width,
             more,
             size_,
             width});
        for (int row = 0; row < more; ++row) {
          float* const to = scores + (int64_t{done + row} / p_.heads * pages + page) * width;
          const float weight = weight_of(first + (done + row) / p_.heads, (done + row) % p_.heads);
          for (int i = 0; i < width; ++i)
            to[i] += weight * std::max(0.f, products[row * width + i]);  // 0 for NaN
        }
      }
    });
  }

  // Of equal scores, the earlier entry wins. The list is in the order of the text, as the cache is.
  void choose(int position, float* scores) const {
    const int entries = (position + 1) / ratio_;
    std::vector<int> best(entries);
    std::iota(best.begin(), best.end(), 0);
    if (entries > p_.kept) {
      std::replace_if(scores, scores + entries, [](float score) { return std::isnan(score); }, -INFINITY);
      std::ranges::nth_element(best, best.begin() + p_.kept, [&](int a, int b) {
        return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
      });
      best.resize(p_.kept);
      std::ranges::sort(best);
    }
    int32_t* const indices = p_.selection.indices + token_at(position) * p_.selection.width;
    const int each = p_.lists_tokens ? ratio_ : 1;
    int count = 0;
    for (const int entry : best) {
      for (int i = 0; i < each; ++i) indices[count++] = entry * each + i;
    }
    for (int place = entries * ratio_; p_.lists_tokens && place <= position; ++place)
      indices[count++] = place;
    std::fill(indices + count, indices + p_.selection.width, -1);
    p_.selection.counts[token_at(position)] = count;
  }

  const SelectEntries& p_;
  const BatchEntry sequence_;
  const int ratio_, size_;
};

}  // namespace

void run(const Compress& p, Parallel& parallel) {
  const std::vector<BatchEntry> sequences = read_batch(p);
  for (const BatchEntry& sequence : sequences) slot_of(p.slots, sequence.index);  // before any write
  const int ratio = p.entries.ratio;
  for (const auto& [index, first_token, tokens, past, total] : sequences) {
    const CompressedSequence<float> text{p, slot_of(p.slots, index), first_token, past, total};
    for_each_row(parallel, total / ratio - past / ratio, 32 * p.reach() * p.entries.size,
                 [&, sequence = index](int64_t i) {
                   close_entry(text, sequence, text.past / ratio + static_cast<int>(i));
                 });
    for (int column = 0; column < p.entries.size; ++column) text.keep(column);
    for (int token = 0; token < tokens; ++token) p.counts[first_token + token] = (past + token + 1) / ratio;
  }
}

void run(const SelectEntries& p, Parallel& parallel) {
  for (const BatchEntry& sequence : read_batch(p)) Selector(p, sequence).select(parallel);
}

}  // namespace spillway::cpu
