#include "cpu/attention.h"

#include "base/error.h"
#include "cpu/kernels.h"
#include "cpu/split.h"

namespace spillway::cpu {
namespace {

const float* floats(const void* data) { return static_cast<const float*>(data); }

// One key-value head of one entry of the batch, and the queries that share it, ordered by token and then by
// head. New tokens take the places [past, total) of the cache; any others are padding.
class SharedHead {
 public:
  SharedHead(const Attention& problem, int64_t index)
      : p_(problem),
        index_(index),
        entry_(index / p_.kv_heads),
        head_(index % p_.kv_heads),
        total_(p_.lengths.last[entry_] + 1),
        past_(std::max(total_ - p_.tokens, 0)) {}

  void append() const {
    append(p_.key, true, p_.past.keys, p_.present.keys);
    append(p_.value, false, p_.past.values, p_.present.values);
  }

  void attend(int64_t first, int count, const Kernels& isa) const {
    const Scoring& scoring = p_.scoring;
    const int group = p_.heads / p_.kv_heads;
    Query queries[kBlockQueries];
    for (int i = 0; i < count; ++i) {
      Query& query = queries[i];
      const auto token = static_cast<int>((first + i) / group);
      const int64_t head = head_ * group + (first + i) % group;
      read(p_.query, token, head, true, query.values);
      for (int j = 0; j < p_.head_size; ++j) query.values[j] *= scoring.scale;
      query.end = scoring.causal ? std::min(past_ + token + 1, total_) : total_;
      query.begin = std::max(query.end - scoring.window, 0);
      query.sink = !scoring.has_sink ? -INFINITY : scoring.sink ? floats(scoring.sink)[head] : 0;
      query.output =
          static_cast<float*>(p_.output) + ((entry_ * p_.tokens + token) * p_.heads + head) * p_.head_size;
    }
    const int64_t start = index_ * p_.present.capacity * p_.head_size;
    isa.attend(queries, count,
               {floats(p_.present.keys) + start, floats(p_.present.values) + start, p_.head_size},
               scoring.softcap);
  }

 private:
  void append(const Heads& heads, bool rotated, const void* past, void* present) const {
    const int64_t size = p_.head_size;
    float* to = static_cast<float*>(present) + index_ * p_.present.capacity * size;
    if (past != present) {
      if (past_ > 0) std::copy_n(floats(past) + index_ * p_.past.capacity * size, past_ * size, to);
      std::fill(to + total_ * size, to + p_.present.capacity * size, 0.f);
    }
    for (int place = past_; place < total_; ++place)
      read(heads, place - past_, head_, rotated, to + place * size);
  }

  // A head of a new token, normalized and perhaps rotated.
  void read(const Heads& heads, int token, int64_t head, bool rotated, float* to) const {
    const int size = p_.head_size;
    std::copy_n(floats(heads.data) + heads.strides(static_cast<int>(entry_), static_cast<int>(head), token),
                size, to);
    if (heads.norm_weight) {
      double squares = 0;
      for (int i = 0; i < size; ++i) squares += double{to[i]} * to[i];
      const auto factor = static_cast<float>(1 / std::sqrt(squares / size + heads.epsilon));
      for (int i = 0; i < size; ++i) to[i] *= factor * floats(heads.norm_weight)[i];
    }
    // Only padding can lie past the tables.
    const int64_t place = past_ + token, pairs = p_.rotary.pairs;
    if (!rotated || place >= p_.rotary.length) return;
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
  const int64_t index_, entry_, head_;
  const int total_, past_;
};

}  // namespace

void attend(const Attention& p, Parallel& parallel) {
  require(p.head_size % kHeadSizeStep == 0, "the head size is ", p.head_size, ", not a multiple of ",
          kHeadSizeStep);
  int64_t longest = 0;
  for (int entry = 0; entry < p.batch; ++entry) {
    const int last = p.lengths.last[entry];
    require(last >= 0 && last < p.present.capacity && last + 1 - p.tokens <= p.past.capacity, "seqlens_k is ",
            last, ", which does not fit the query and the cache");
    require(p.rotary.pairs == 0 || last < p.rotary.length, "position ", last,
            " is outside the rotary tables");
    longest = std::max<int64_t>(longest, last + 1);
  }
  const int64_t heads = int64_t{p.batch} * p.kv_heads;
  const int64_t written = p.past.keys == p.present.keys ? p.tokens : p.present.capacity;
  for_each_row(parallel, heads, 4 * written * p.head_size,
               [&](int64_t head) { SharedHead(p, head).append(); });

  // Each block reads the cache anew, so blocks are as large as still gives every thread one.
  const Kernels& isa = kernels();
  const int64_t queries = int64_t{p.tokens} * (p.heads / p.kv_heads);
  const int64_t block =
      std::min<int64_t>(ceil_div(queries, ceil_div(parallel.threads(), heads)), kBlockQueries);
  const int64_t blocks = ceil_div(queries, block);
  const auto run = [&](int64_t i) {
    const int64_t first = (blocks - 1 - i % blocks) * block;  // those with the most keys start first
    SharedHead(p, i / blocks).attend(first, static_cast<int>(std::min(block, queries - first)), isa);
  };
  for_each_row(parallel, heads * blocks, (8 + block) * longest * p.head_size / 2, run);
}

}  // namespace spillway::cpu
