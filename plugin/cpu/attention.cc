#include "cpu/attention.h"

#include <span>
#include <vector>

#include "base/error.h"
#include "cpu/grouped.h"
#include "cpu/kernels.h"
#include "cpu/key_spans.h"
#include "cpu/rows.h"
#include "cpu/split.h"

namespace spillway::cpu {
namespace {

BatchEntry read_last(const Attention& p, int index) {
  const int last = p.lengths.last[index];
  require(last >= 0 && last < p.present.capacity && last + 1 - p.tokens <= p.past.capacity, "seqlens_k is ",
          last, ", which does not fit the query and the cache");
  require(p.rotary.pairs == 0 || last < p.rotary.length, "position ", last, " is outside the rotary tables");
  return {index, 0, p.tokens, std::max(last + 1 - p.tokens, 0), last + 1};
}

// How many of its first tokens see just what they would without a selection, and so can read the cache
// together.
int count_dense_tokens(const Selection& selection, const BatchEntry& entry) {
  if (!selection.counts) return entry.tokens;
  const Entries& entries = selection.entries;
  int dense = 0;
  for (int token = 0; token < entry.tokens; ++token) {
    const int count = selection.counts[entry.first_token + token], seen = entry.past + token + 1;
    const int visible = entries.data ? std::min(seen / entries.ratio, entries.capacity()) : seen;
    require(count >= (entries.data ? 0 : 1) && count <= std::min(selection.width, visible),
            "a token selects ", count, " keys");
    if (selection.indices && count > 0) {
      const int32_t* const indices = selection.indices + int64_t{entry.first_token + token} * selection.width;
      const auto [least, most] = std::ranges::minmax(std::span(indices, count));
      require(least >= 0 && most < visible, "a token selects keys outside the ", visible, " that it can see");
    }
    dense += token == dense && count == (entries.data ? 0 : visible);
  }
  return dense;
}

float* output_of(const Attention& p, const BatchEntry& entry, int token, int head) {
  return static_cast<float*>(p.output) + p.output_strides(entry.index, head, entry.first_token + token);
}

// An entry that has tokens, and how its work is divided.
struct Work {
  BatchEntry entry;
  int dense_tokens;
  KeySpans spans;  // of those
};

// Some queries of one key-value head, against one span of its keys or against a selection.
struct Block {
  const Work* work;
  int head, first, count, span;
  const Selection* selection;
};

// One key-value head of one entry, and the queries that share it, ordered by token and then by head.
class SharedHead {
 public:
  SharedHead(const Attention& problem, const BatchEntry& entry, int head)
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
    if (p_.value.data) append(p_.value, false, p_.past.values, p_.present.values);
  }

  // With a selection, the queries must be of one token.
  void attend(const Block& block, const Kernels& isa) const {
    const int first = block.first, count = block.count;
    const Selection* const selection = block.selection;
    const Scoring& scoring = p_.scoring;
    const int group = p_.heads / p_.kv_heads;
    std::vector<HeadCache::Row> selected;
    if (selection) selected = list_rows(*selection, first / group);
    Query queries[kBlockQueries];
    for (int i = 0; i < count; ++i) {
      Query& query = queries[i];
      const int token = (first + i) / group, head = head_ * group + (first + i) % group;
      read_query(token, head, query.values);
      for (int j = 0; j < p_.head_size; ++j) query.values[j] *= scoring.scale;
      const int own_end = std::min(entry_.past + token + 1, entry_.total);
      query.begin = std::max(own_end - scoring.window, 0);
      query.end = scoring.causal ? own_end : entry_.total;
      if (selection) query.begin = 0, query.end = static_cast<int>(selected.size());
      query.sink = !scoring.has_sink ? -INFINITY : scoring.sink ? floats(scoring.sink)[head] : 0;
      query.output = output_of(p_, entry_, token, head);
      query.log_sum = nullptr;
      if (!selection) block.work->spans.confine(query, int64_t{token} * p_.heads + head, block.span);
    }
    HeadCache cache = p_.grouped.bits ? widen({queries, size_t(count)}) : cache_;
    if (selection) cache.selected = selected.data();
    isa.attend(queries, count, cache, scoring.softcap);
  }

 private:
  // Where a row of a grouped cache is, from the start of this head.
  int64_t grouped_offset(int key) const {
    return cache_.pages[key / kPageTokens] * cache_.page_step + key % kPageTokens * p_.present.strides.token;
  }

  // The rows that these queries see, in this thread's memory. The queries then count from the first of them.
  HeadCache widen(std::span<Query> queries) const {
    const int begin = queries.front().begin, end = queries.back().end, size = p_.head_size;
    thread_local std::vector<float> keys, values;
    for (const auto& [stored, wide] : {std::pair(cache_.keys, &keys), std::pair(cache_.values, &values)}) {
      if (const size_t needed = size_t(end - begin) * size; wide->size() < needed) wide->resize(needed);
      for (int key = begin; key < end; ++key)
        load_grouped(p_.grouped, stored + grouped_offset(key), size,
                     wide->data() + int64_t{key - begin} * size);
    }
    for (Query& query : queries) query.begin -= begin, query.end -= begin;
    return {keys.data(), values.data(), size, size};
  }

  std::vector<HeadCache::Row> list_rows(const Selection& selection, int token) const {
    const Entries& entries = selection.entries;
    const int64_t row = entry_.first_token + token;
    const int end = entry_.past + token + 1,
              begin = entries.data ? std::max(end - p_.scoring.window, 0) : end;
    std::vector<HeadCache::Row> rows;
    rows.reserve(end - begin + selection.counts[row]);
    for (int key = begin; key < end; ++key) rows.push_back(cache_.row(key));
    for (int i = 0; i < selection.counts[row]; ++i) {
      const int index = selection.indices ? selection.indices[row * selection.width + i] : i;
      if (!entries.data) {
        rows.push_back(cache_.row(index));
        continue;
      }
      const float* const both = floats(entries.data) + entries.offset(entry_.index, index);
      rows.push_back({both, both});
    }
    return rows;
  }

  void append(const Heads& heads, bool rotated, const void* past, void* present) const {
    const int64_t size = p_.head_size;
    float* to = static_cast<float*>(present) + start_;
    if (!p_.pages.table && past != present) {
      if (entry_.past > 0)
        std::copy_n(floats(past) + p_.past.strides(entry_.index, head_, 0), entry_.past * size, to);
      std::fill(to + entry_.total * size, to + p_.present.capacity * size, 0.f);
    }
    for (int token = 0; token < entry_.total - entry_.past; ++token) {
      float wide[problems::kMaxHeadSize];
      float* const row = p_.grouped.bits ? wide : to + cache_.offset(entry_.past + token);
      std::copy_n(head_of(heads, token, head_), size, row);
      normalize(row, p_.head_size, floats(heads.norm_weight), heads.epsilon);
      normalize(row, p_.value_size, p_.latent.norm_weight, heads.epsilon);
      if (rotated) rotate(token, row + p_.rotary.offset);
      if (p_.grouped.bits)
        store_grouped(p_.grouped, row, p_.head_size, to + grouped_offset(entry_.past + token));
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
    cpu::rotate(cos, sin, p_.rotary.pairs, p_.rotary.interleaved, to);
  }

  const Attention& p_;
  const BatchEntry& entry_;
  const int head_;
  int64_t start_;  // of this head in the cache, or in its first page
  HeadCache cache_;
};

// A step's keys are divided until the batch has about kWantedBlocks. A prompt has blocks enough.
Work divide_keys(const Attention& p, const BatchEntry& entry, const Selection& selection) {
  constexpr int kStepTokens = 8, kWantedBlocks = 64;
  const int dense = count_dense_tokens(selection, entry);
  const bool is_step = dense == entry.tokens && dense <= kStepTokens;
  const int most = is_step ? static_cast<int>(ceil_div(kWantedBlocks, int64_t{p.batch} * p.kv_heads)) : 1;
  const int begin = std::max(std::min(entry.past + 1, entry.total) - p.scoring.window, 0);
  return {entry, dense, KeySpans(begin, entry.total, most, int64_t{dense} * p.heads, p.value_size)};
}

// Each block of queries reads the cache anew, so blocks are as large as still gives each of `threads` one.
// Returns their work, as `split` counts it.
int64_t add_blocks(const Attention& p, const Work& work, const Selection& selection, int64_t threads,
                   std::vector<Block>& blocks) {
  const BatchEntry& entry = work.entry;
  const int group = p.heads / p.kv_heads, queries = work.dense_tokens * group, spans = work.spans.count();
  const auto size = static_cast<int>(
      std::clamp<int64_t>(ceil_div(queries, ceil_div(threads, p.kv_heads * spans)), 1, kBlockQueries));
  int64_t cost = 0;
  for (int head = 0; head < p.kv_heads; ++head) {
    for (int first = round_up(queries, size) - size; first >= 0; first -= size) {  // the most keys first
      for (int span = 0; span < spans; ++span)
        blocks.push_back({&work, head, first, std::min(size, queries - first), span});
      cost += int64_t{8 + size} * entry.total;
    }
    for (int token = work.dense_tokens; token < entry.tokens; ++token) {
      for (int done = 0; done < group; done += kBlockQueries)
        blocks.push_back(
            {&work, head, token * group + done, std::min(kBlockQueries, group - done), 0, &selection});
      cost += int64_t{8 + group} * (kPageTokens + selection.counts[entry.first_token + token]);
    }
  }
  return cost * p.head_size / 2;
}

}  // namespace

BatchEntry read_paged_entry(const int32_t* starts, const int32_t* pasts, int tokens, const Pages& pages,
                            int window, int index) {
  const int start = starts[index], end = starts[index + 1], past = pasts[index];
  require(start >= 0 && start <= end && end <= tokens, "a sequence has the tokens from ", start, " to ", end,
          " of ", tokens);
  require(past >= 0 && past <= pages.per_entry * kPageTokens - (end - start), "a sequence has a past of ",
          past, " tokens, which does not fit its table of pages");
  const int total = past + end - start, first_seen = std::max(past + 1 - window, 0);
  for (int i = first_seen / kPageTokens; end > start && i <= (total - 1) / kPageTokens; ++i) {
    const int page = pages.table[int64_t{index} * pages.per_entry + i];
    require(page >= 0 && page < pages.count, "page ", page, " is not among the ", pages.count);
  }
  return {index, start, end - start, past, total};
}

void attend(const Attention& problem, Parallel& parallel, const Selection& selection) {
  Attention p = problem;
  if (p.value_size == 0) p.value_size = p.head_size;
  for (const int size : {p.head_size, p.value_size})
    require(size % kHeadSizeStep == 0, "the head size is ", size, ", not a multiple of ", kHeadSizeStep);
  std::vector<Work> works;
  int64_t written = 0;
  for (int index = 0; index < p.batch; ++index) {
    const BatchEntry entry = p.lengths.starts ? read_paged_entry(p.lengths.starts, p.lengths.pasts, p.tokens,
                                                                 p.pages, p.scoring.window, index)
                                              : read_last(p, index);
    if (entry.tokens > 0) works.push_back(divide_keys(p, entry, selection));
    written += p.pages.table || p.past.keys == p.present.keys ? entry.tokens : p.present.capacity;
  }
  if (works.empty()) return;
  const int64_t entries = std::ssize(works);
  for_each_row(parallel, entries * p.kv_heads, 4 * written / entries * p.head_size, [&](int64_t i) {
    SharedHead(p, works[i / p.kv_heads].entry, static_cast<int>(i % p.kv_heads)).append();
  });

  std::vector<Block> blocks;
  int64_t cost = 0;
  for (const Work& work : works)
    cost += add_blocks(p, work, selection, ceil_div(parallel.threads(), entries), blocks);
  const Kernels& isa = kernels();
  for_each_row(parallel, std::ssize(blocks), cost / std::ssize(blocks), [&](int64_t i) {
    SharedHead(p, blocks[i].work->entry, blocks[i].head).attend(blocks[i], isa);
  });

  for (const Work& work : works) {
    if (work.spans.count() == 1) continue;
    for_each_row(parallel, work.dense_tokens * p.heads, 2 * work.spans.count() * p.value_size,
                 [&](int64_t i) {
                   const auto token = static_cast<int>(i / p.heads), head = static_cast<int>(i % p.heads);
                   work.spans.join(i, output_of(p, work.entry, token, head), isa);
                 });
  }
}

}  // namespace spillway::cpu
