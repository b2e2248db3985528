// The first kernel of SelectEntries: it finds what each token sees, and prepares its query for scoring.
#pragma once

#include "cuda/attention/sparse/pooling.cuh"

namespace spillway::cuda {

// A team has one head of one of the round's tokens. Heads are padded to whole quads.
template <class T>
__global__ void __launch_bounds__(Team::kThreads)
    paged_queries_kernel(const __grid_constant__ SelectEntries p, const __grid_constant__ Indexer scoring,
                         const __grid_constant__ IndexerWork work) {
  extern __shared__ uint4 shared[];
  const int item = blockIdx.x * Team::kPerBlock + Team::index(), heads = round_up(p.heads, kQuad);
  const int token = work.first + item / heads, head = item % heads;
  await_previous();
  if (item >= work.count * heads) return;
  if (head >= p.heads) return store_head(scoring, work, nullptr, item, 0);
  if (head == 0 && Team::lane() == 0) {
    const RaggedToken place(p.batch, p.pasts, p.entries.pages, token);
    const int seen = place.fits ? place.position + 1 : 0;
    work.views[token] = View{place.sequence, seen / p.entries.ratio, seen};
  }

  const Turn& turn = p.turn;
  const T* const cos = static_cast<const T*>(turn.table) + int64_t{token} * turn.pairs;
  const Angles<T> angles{cos, cos + int64_t{turn.tokens} * turn.pairs, turn.pairs, turn.offset,
                         turn.interleaved};
  const T* const query = static_cast<const T*>(p.query.data) + p.query(token, head);
  const T* const weights = static_cast<const T*>(p.weights.data);
  Team team(shared, p.entries.size);
  team.prepare([&](int column) { return load_floats(query + column); }, static_cast<const T*>(p.query_norm),
               p.epsilon, angles);
  store_head(scoring, work, &team, item, weights ? float(weights[p.weights(token, 0) + head]) : 1);
}

}  // namespace spillway::cuda
