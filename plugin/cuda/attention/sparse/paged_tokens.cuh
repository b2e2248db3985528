// The first kernel of an indexer with a paged cache: it stores the keys, closes entries and prepares queries.
#pragma once

#include "cuda/attention/sparse/pooling.cuh"

namespace spillway::cuda {

// One of the tokens of the whole batch.
template <class T>
class PagedToken {
 public:
  __device__ PagedToken(const PagedIndexer& problem, int token)
      : p(problem), token_(token), request_(request_of(p.batch.starts, p.batch.sequences, token)) {
    past_ = p.pasts[request_];
    position_ = int64_t{past_} + token - p.batch.starts[request_];
  }

  // What it sees: nothing, after a fault.
  __device__ View store_key(Team& team) const {
    const bool fits = past_ >= 0 && p.batch.starts[request_] >= 0 && position_ >= past_ &&
                      position_ < int64_t{p.pages.per_entry} * kPageTokens;
    if (!fits) return report(p.batch.fault, Fault::sequence_length, position_), View{};
    const int number = p.pages.table[int64_t{request_} * p.pages.per_entry + position_ / kPageTokens];
    if (number < 0 || number >= p.pages.count)
      return report(p.batch.fault, Fault::index_out_of_range, number), View{};

    T* const page = static_cast<T*>(p.pool) + number * p.page_elements();
    const int place = position_ % kPageTokens, seen = position_ + 1;
    team.each_column([&](int column) {
      store_floats(page, kTypeOf<T>, place * p.head_size + column, load_floats(key(page, 0) + column));
    });
    if (seen % p.ratio == 0) {
      team.prepare([&](int column) { return mean(page, column); }, static_cast<const T*>(p.key_norm),
                   p.epsilon, angles(p.entry_rotations));
      team.each_column([&](int column) {
        const int row = kPageTokens + place / p.ratio;
        store_floats(page, kTypeOf<T>, row * p.head_size + column, team.chunk(column));
      });
    }
    return {request_, seen / p.ratio, seen};
  }

  __device__ void prepare_query(Team& team, int head) const {
    const T* const query = static_cast<const T*>(p.query.data) + p.query(token_, head);
    team.prepare([&](int column) { return load_floats(query + column); }, static_cast<const T*>(p.query_norm),
                 p.epsilon, angles(p.rotations));
  }

 private:
  __device__ Angles<T> angles(const void* rotations) const {
    const T* const cos = static_cast<const T*>(rotations) + int64_t{token_} * p.pairs;
    return {cos, cos + int64_t{p.batch.tokens} * p.pairs, p.pairs};
  }

  // Of the token so far back in its entry. Those of this run may not have reached the page yet.
  __device__ const T* key(const T* page, int back) const {
    if (position_ - back < past_) return page + (position_ - back) % kPageTokens * p.head_size;
    return static_cast<const T*>(p.key.data) + p.key(token_ - back, 0);
  }

  __device__ Floats mean(const T* page, int column) const {
    Floats sum{};
    for (int back = p.ratio - 1; back >= 0; --back) {
      const Floats x = load_floats(key(page, back) + column);
      for (int i = 0; i < kChunk; ++i) sum.at[i] += x.at[i] / p.ratio;
    }
    return sum;
  }

  const PagedIndexer& p;
  int token_, request_, past_;
  int64_t position_;
};

// A team has one head. Those of the round's keys come first, and then `query_heads` for each token.
template <class T>
__global__ void __launch_bounds__(Team::kThreads)
    paged_tokens_kernel(const __grid_constant__ PagedIndexer p, const __grid_constant__ Indexer scoring,
                        const __grid_constant__ IndexerWork work, int query_heads) {
  extern __shared__ uint4 shared[];
  Team team(shared, p.head_size);
  const int index = blockIdx.x * Team::kPerBlock + Team::index(), item = index - work.count;
  await_previous();
  if (item < 0) {
    const View view = PagedToken<T>(p, work.first + index).store_key(team);
    if (Team::lane() == 0) work.views[work.first + index] = view;
  } else if (item < work.count * query_heads) {
    const int head = item % query_heads;
    if (head < p.heads) PagedToken<T>(p, work.first + item / query_heads).prepare_query(team, head);
    store_head(scoring, work, head < p.heads ? &team : nullptr, item, 1);
  }
}

}  // namespace spillway::cuda
