// A page's entries are stored transposed, [head size, entries], so that each lane scores one of them.
#include "cpu/indexer.h"

#include <numeric>
#include <vector>

#include "cpu/attention.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/split.h"

namespace spillway::cpu {
namespace {

constexpr int kBlockRows = 64;  // heads of neighbouring tokens, which read the entries together

const float* floats(const void* data) { return static_cast<const float*>(data); }

class SequenceIndexer {
 public:
  SequenceIndexer(const PagedIndexer& problem, const BatchEntry& sequence)
      : p_(problem), sequence_(sequence) {}

  void store() const {
    for (int position = sequence_.past; position < sequence_.total; ++position) {
      std::copy_n(floats(p_.key.data) + p_.key(token_at(position), 0), p_.head_size, key_at(position));
      if ((position + 1) % p_.ratio == 0) close_entry(position);
    }
  }

  void select(Parallel& parallel) const {
    const int block = std::max(kBlockRows / p_.heads, 1);
    std::vector<float> scores;
    for (int first = sequence_.past; first < sequence_.total; first += block) {
      const int count = std::min(block, sequence_.total - first), entries = (first + count) / p_.ratio;
      const int pages = entries > p_.kept ? ceil_div(entries, p_.page_entries()) : 0;
      const int64_t pitch = int64_t{pages} * p_.page_entries();
      scores.resize(count * pitch);
      if (pages > 0) score(first, count, pages, scores.data(), parallel);
      for_each_row(parallel, count, 16 * pitch + p_.selection.width,
                   [&](int64_t i) { choose(first + static_cast<int>(i), scores.data() + i * pitch); });
    }
  }

 private:
  int64_t token_at(int position) const { return sequence_.first_token + position - sequence_.past; }

  float* page_at(int64_t number) const {
    const int page = p_.pages.table[int64_t{sequence_.index} * p_.pages.per_entry + number];
    return static_cast<float*>(p_.pool) + page * p_.page_elements();
  }

  float* key_at(int position) const {
    return page_at(position / kPageTokens) + position % kPageTokens * p_.head_size;
  }

  float* entries_of(int64_t page) const { return page_at(page) + kPageTokens * p_.head_size; }

  void prepare(const float* from, const void* norm, const void* rotations, int position, float* to) const {
    normalize(from, floats(norm), p_.head_size, p_.epsilon, to);
    const float* const cosines = floats(rotations) + token_at(position) * p_.pairs;
    rotate(cosines, cosines + int64_t{p_.batch.tokens} * p_.pairs, p_.pairs, false, to);
  }

  void close_entry(int last) const {
    float entry[kMaxIndexHeadSize] = {};
    for (int position = last + 1 - p_.ratio; position <= last; ++position)
      kernels().add_scaled(key_at(position), 1.f / static_cast<float>(p_.ratio), p_.head_size, entry);
    prepare(entry, p_.key_norm, p_.entry_rotations, last, entry);
    float* const column = entries_of(last / kPageTokens) + last % kPageTokens / p_.ratio;
    for (int i = 0; i < p_.head_size; ++i) column[i * p_.page_entries()] = entry[i];
  }

  // `scores` is [count, the entries of `pages`]. Those of entries that do not exist yet mean nothing.
  void score(int first, int count, int pages, float* scores, Parallel& parallel) const {
    const int rows = count * p_.heads, width = p_.page_entries();
    std::vector<float> queries(static_cast<size_t>(rows) * p_.head_size);
    for (int row = 0; row < rows; ++row) {
      const int position = first + row / p_.heads;
      prepare(floats(p_.query.data) + p_.query(token_at(position), row % p_.heads), p_.query_norm,
              p_.rotations, position, queries.data() + row * p_.head_size);
    }
    std::fill_n(scores, int64_t{count} * pages * width, 0.f);
    const Kernels& isa = kernels();
    for_each_row(parallel, pages, int64_t{4 + rows} * width * p_.head_size / 4, [&](int64_t page) {
      for (int done = 0; done < rows; done += kBlockRows) {
        const int more = std::min(kBlockRows, rows - done);
        float products[kBlockRows * kPageTokens];
        isa.multiply_add({{queries.data() + done * p_.head_size, p_.head_size},
                          {entries_of(page), width},
                          products,
                          width,
                          more,
                          p_.head_size,
                          width});
        for (int row = 0; row < more; ++row) {
          float* const to = scores + (int64_t{done + row} / p_.heads * pages + page) * width;
          for (int i = 0; i < width; ++i) to[i] += std::max(0.f, products[row * width + i]);  // 0 for NaN
        }
      }
    });
  }

  // Of equal scores, the earlier entry wins. The list is in the order of the text, as the cache is.
  void choose(int position, const float* scores) const {
    const int entries = (position + 1) / p_.ratio;
    std::vector<int> best(entries);
    std::iota(best.begin(), best.end(), 0);
    if (entries > p_.kept) {
      std::ranges::nth_element(best, best.begin() + p_.kept, [&](int a, int b) {
        return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
      });
      best.resize(p_.kept);
      std::ranges::sort(best);
    }
    int32_t* const indices = p_.selection.indices + token_at(position) * p_.selection.width;
    int count = 0;
    for (const int entry : best) {
      for (int i = 0; i < p_.ratio; ++i) indices[count++] = entry * p_.ratio + i;
    }
    for (int place = entries * p_.ratio; place <= position; ++place) indices[count++] = place;
    std::fill(indices + count, indices + p_.selection.width, -1);
    p_.selection.counts[token_at(position)] = count;
  }

  const PagedIndexer& p_;
  const BatchEntry sequence_;
};

}  // namespace

void run(const PagedIndexer& p, Parallel& parallel) {
  std::vector<SequenceIndexer> sequences;
  for (int index = 0; index < p.batch.sequences; ++index) {
    sequences.emplace_back(
        p, read_paged_entry(p.batch.starts, p.pasts, p.batch.tokens, p.pages, kMaxAttentionLength, index));
  }
  for (const SequenceIndexer& sequence : sequences) {
    sequence.store();
    if (p.selection.indices) sequence.select(parallel);
  }
}

}  // namespace spillway::cpu
