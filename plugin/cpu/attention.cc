#include "cpu/attention.h"

#include <vector>

#include "base/error.h"
#include "cpu/kernels.h"
#include "cpu/split.h"

namespace spillway::cpu {
namespace {

const float* floats(const void* data) { return static_cast<const float*>(data); }

// An entry of the batch. Its new tokens take the places [past, total) of the cache; any others are padding.
struct Entry {
  int index, first_token, tokens, past, total;
};

Entry read_last(const Attention& p, int index) {
  const int last = p.lengths.last[index];
  require(last >= 0 && last < p.present.capacity && last + 1 - p.tokens <= p.past.capacity, "seqlens_k is ",
          last, ", which does not fit the query and the cache");
  require(p.rotary.pairs == 0 || last < p.rotary.length, "position ", last, " is outside the rotary tables");
  return {index, 0, p.tokens, std::max(last + 1 - p.tokens, 0), last + 1};
}

Entry read_starts(const Attention& p, int index) {
  const int start = p.lengths.starts[index], end = p.lengths.starts[index + 1], past = p.lengths.pasts[index];
  require(start >= 0 && start <= end && end <= p.tokens, "a sequence has the tokens from ", start, " to ",
          end, " of ", p.tokens);
  require(past >= 0 && past <= p.present.capacity - (end - start), "a sequence has a past of ", past,
          " tokens, which does not fit its table of pages");
  const int total = past + end - start, first_seen = std::max(past + 1 - p.scoring.window, 0);
  for (int i = first_seen / kPageTokens; end > start && i <= (total - 1) / kPageTokens; ++i) {
    const int page = p.pages.table[int64_t{index} * p.pages.per_entry + i];
    require(page >= 0 && page < p.pages.count, "page ", page, " is not among the ", p.pages.count);
  }
  return {index, start, end - start, past, total};
}

// One key-value head of one entry, and the queries that share it, ordered by token and then by head.
class SharedHead {
 public:
  SharedHead(const Attention& problem, const Entry& entry, int head)
      : p_(problem), entry_(entry), head_(head) {
    const Strides& strides = p_.present.strides;
    const int32_t* pages =
        p_.pages.table ? p_.pages.table + int64_t{entry.index} * p_.pages.per_entry : nullptr;
    start_ = strides(pages ? 0 : entry.index, head, 0);
    cache_ = {floats(p_.present.keys) + start_,
              floats(p_.present.values) + start_,
              p_.head_size,
              p_.value_size,
              pages,
              strides.entry};
  }

  void append() const {
    append(p_.key, true, p_.past.keys, p_.present.keys);
    if (!p_.latent.used) append(p_.value, false, p_.past.values, p_.present.values);
  }

  void attend(int64_t first, int count, const Kernels& isa) const {
    const Scoring& scoring = p_.scoring;
    const int group = p_.heads / p_.kv_heads;
    Query queries[kBlockQueries];
    for (int i = 0; i < count; ++i) {
      Query& query = queries[i];
      const auto token = static_cast<int>((first + i) / group);
      const auto head = static_cast<int>(head_ * group + (first + i) % group);
      read_query(token, head, query.values);
      for (int j = 0; j < p_.head_size; ++j) query.values[j] *= scoring.scale;
      query.end = scoring.causal ? std::min(entry_.past + token + 1, entry_.total) : entry_.total;
      query.begin = std::max(query.end - scoring.window, 0);
      query.sink = !scoring.has_sink ? -INFINITY : scoring.sink ? floats(scoring.sink)[head] : 0;
      query.output =
          static_cast<float*>(p_.output) + p_.output_strides(entry_.index, head, entry_.first_token + token);
    }
    isa.attend(queries, count, cache_, scoring.softcap);
  }

 private:
  void append(const Heads& heads, bool rotated, const void* past, void* present) const {
    const int64_t size = p_.head_size;
    float* to = static_cast<float*>(present) + start_;
    if (!p_.pages.table && past != present) {
      if (entry_.past > 0)
        std::copy_n(floats(past) + p_.past.strides(entry_.index, head_, 0), entry_.past * size, to);
      std::fill(to + entry_.total * size, to + p_.present.capacity * size, 0.f);
    }
    for (int token = 0; token < entry_.total - entry_.past; ++token) {
      float* const row = to + cache_.offset(entry_.past + token);
      std::copy_n(head_of(heads, token, head_), size, row);
      normalize(row, p_.head_size, floats(heads.norm_weight), heads.epsilon);
      normalize(row, p_.value_size, p_.latent.norm_weight, heads.epsilon);
      if (rotated) rotate(token, row + p_.rotary.offset);
    }
  }

  const float* head_of(const Heads& heads, int token, int head) const {
    return floats(heads.data) + heads.strides(entry_.index, head, entry_.first_token + token);
  }

  void read_query(int token, int head, float* to) const {
    const int own = p_.latent.used ? p_.rotary.offset : p_.head_size;
    std::copy_n(head_of(p_.query, token, head), own, to);
    if (p_.latent.used) std::copy_n(head_of(p_.latent.rotating, token, head), p_.head_size - own, to + own);
    normalize(to, p_.head_size, floats(p_.query.norm_weight), p_.query.epsilon);
    rotate(token, to + p_.rotary.offset);
  }

  // Without a weight there is no norm.
  static void normalize(float* values, int size, const float* weight, float epsilon) {
    if (!weight) return;
    double squares = 0;
    for (int i = 0; i < size; ++i) squares += double{values[i]} * values[i];
    const auto factor = static_cast<float>(1 / std::sqrt(squares / size + epsilon));
    for (int i = 0; i < size; ++i) values[i] *= factor * weight[i];
  }

  void rotate(int token, float* to) const {
    // Only padding can lie past the tables.
    const int64_t place = (p_.rotary.by_token ? entry_.first_token : entry_.past) + token,
                  pairs = p_.rotary.pairs;
    if (place >= p_.rotary.length) return;
    const float *cos = floats(p_.rotary.cos) + place * pairs, *sin = floats(p_.rotary.sin) + place * pairs;
    const auto turn = [&](int64_t i, float& x, float& y) {
      const float a = x, b = y;
      x = a * cos[i] - b * sin[i], y = b * cos[i] + a * sin[i];
    };
    if (p_.rotary.interleaved) {
      for (int64_t i = 0; i < pairs; ++i) turn(i, to[2 * i], to[2 * i + 1]);
    } else {
      for (int64_t i = 0; i < pairs; ++i) turn(i, to[i], to[i + pairs]);
    }
  }

  const Attention& p_;
  const Entry& entry_;
  const int head_;
  int64_t start_;  // of this head in the cache, or in its first page
  HeadCache cache_;
};

}  // namespace

void attend(const Attention& problem, Parallel& parallel) {
  Attention p = problem;
  if (p.value_size == 0) p.value_size = p.head_size;
  for (const int size : {p.head_size, p.value_size})
    require(size % kHeadSizeStep == 0, "the head size is ", size, ", not a multiple of ", kHeadSizeStep);
  std::vector<Entry> entries;
  int64_t written = 0;
  for (int index = 0; index < p.batch; ++index) {
    const Entry entry = p.lengths.starts ? read_starts(p, index) : read_last(p, index);
    if (entry.tokens > 0) entries.push_back(entry);
    written += p.pages.table || p.past.keys == p.present.keys ? entry.tokens : p.present.capacity;
  }
  if (entries.empty()) return;
  const int64_t heads = std::ssize(entries) * p.kv_heads;
  for_each_row(parallel, heads, 4 * written / std::ssize(entries) * p.head_size, [&](int64_t i) {
    SharedHead(p, entries[i / p.kv_heads], static_cast<int>(i % p.kv_heads)).append();
  });

  // Each block of queries reads the cache anew, so blocks are as large as still gives every thread one.
  struct Block {
    const Entry* entry;
    int head, first, count;
  };
  std::vector<Block> blocks;
  int64_t work = 0;
  for (const Entry& entry : entries) {
    const int queries = entry.tokens * (p.heads / p.kv_heads);
    const auto size = static_cast<int>(
        std::min<int64_t>(ceil_div(queries, ceil_div(parallel.threads(), heads)), kBlockQueries));
    for (int head = 0; head < p.kv_heads; ++head) {
      for (int first = (queries - 1) / size * size; first >= 0; first -= size) {  // the most keys first
        blocks.push_back({&entry, head, first, std::min(size, queries - first)});
        work += int64_t{8 + size} * entry.total * p.head_size / 2;
      }
    }
  }
  const Kernels& isa = kernels();
  for_each_row(parallel, std::ssize(blocks), work / std::ssize(blocks), [&](int64_t i) {
    const Block& block = blocks[i];
    SharedHead(p, *block.entry, block.head).attend(block.first, block.count, isa);
  });
}

}  // namespace spillway::cpu
