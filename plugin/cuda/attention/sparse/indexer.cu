// Divides an indexer's tokens into rounds and launches its kernels.
#include <algorithm>

#include "cuda/attention/sparse/best_entries.cuh"
#include "cuda/attention/sparse/paged_queries.cuh"
#include "cuda/attention/sparse/scores.cuh"
#include "cuda/attention/sparse/workspace.h"

namespace spillway::cuda {
namespace {

constexpr int64_t kRoundBytes = 256 << 20;
constexpr int kMaxRoundTokens = 1 << 15;
constexpr int kMaxFusedTokens = 8;  // of a request, on average, for one block to take its whole step

// A block has a span of a request's mask. The first launch only counts them; the second ranks the tokens.
__global__ void __launch_bounds__(kScanThreads)
    rank_kernel(const __grid_constant__ Indexer p, const __grid_constant__ IndexerWork work, int32_t* spans,
                bool ranks) {
  const int place = blockIdx.x * kScanThreads + threadIdx.x;
  const int64_t row = int64_t{blockIdx.y} * p.mask_width;
  spans += int64_t{blockIdx.y} * gridDim.x;
  await_previous();
  const bool counts = place < p.mask_width && p.mask[row + place] != 0;
  const Scan own = scan_block(counts);
  if (!ranks) {
    if (threadIdx.x == 0) spans[blockIdx.x] = own.total;
    return;
  }
  int earlier = 0;
  for (int span = threadIdx.x; span < blockIdx.x; span += kScanThreads) earlier += spans[span];
  const int rank = scan_block(earlier).total + own.before;
  if (place < p.mask_width) work.ranks[row + place] = rank + counts;
  if (counts) work.places[row + rank] = place;
}

// A block passes on one token's selection, or empties it where it or its request has failed.
__global__ void reuse_kernel(const __grid_constant__ Indexer p, const View* views) {
  const int token = blockIdx.x;
  await_previous();
  int status = p.reuse.status[token], count = p.reuse.counts[token];
  if (status == 0 && (count < 0 || count > p.width)) status = int(SelectionStatus::invalid);
  if (status == 0 && !p.reuse.holds) status = int(views[token].status);
  if (status != 0) count = 0;
  const int64_t row = int64_t{token} * p.width;
  for (int i = threadIdx.x; i < p.width; i += blockDim.x)
    p.indices[row + i] = i < count ? p.reuse.indices[row + i] : -1;
  __syncthreads();  // the outputs may be the inputs
  if (threadIdx.x == 0) p.counts[token] = count, p.token_status[token] = status;
}

class Steps {
 public:
  Steps(const Indexer& problem, void* workspace) : p(problem), space_(workspace) {
    if (p.pools_all) p.entries = space_.take<float>(int64_t{p.batch} * p.capacity * p.head_size);
    const int64_t masked = int64_t{p.batch} * p.mask_width;
    work_ = {space_.take<View>(p.tokens), space_.take<int32_t>(masked), space_.take<int32_t>(masked),
             p.head_size <= 128 ? 128 : kMaxIndexHeadSize};
    spans_ = space_.take<int32_t>(int64_t{p.batch} * ceil_div(p.mask_width, kScanThreads));
    if (p.reuse.indices || p.kept == 0) return;

    work_.pitch = round_up(p.capacity, 4 * kScoreGroup);
    const int quads = ceil_div(p.heads, kQuad);
    const int64_t token_bytes = work_.pitch * sizeof(uint32_t) + quads * work_.dim * sizeof(uint4);
    round_ = std::min<int64_t>({std::max<int64_t>(kRoundBytes / token_bytes, 1), kMaxRoundTokens, p.tokens});
    work_.queries = space_.take<uint4>((int64_t{round_} * quads + 1) * work_.dim);
    work_.weights = space_.take<float>((int64_t{round_} * quads + 1) * kQuad);
    work_.scores = space_.take<uint32_t>(int64_t{round_} * work_.pitch);
    work_.maxima = space_.take<uint32_t>(int64_t{round_} * work_.pitch / kScoreGroup);
  }

  int64_t bytes() const { return space_.bytes(); }

  void run(Stream stream) {
    for (const bool ranks : {false, true})
      launch(rank_kernel, {dim3(ceil_div(p.mask_width, kScanThreads), p.batch), kScanThreads}, stream, p,
             work_, spans_, ranks);

    const int workers = p.reuse.holds ? 0 : count_workers();
    const bool fused = workers <= 1;
    work_.count = round_;
    pool({workers, true, fused}, work_.count, stream);
    if (!fused) pool({1, false, true}, 0, stream);
    if (p.reuse.indices) return launch(reuse_kernel, {dim3(p.tokens), 256}, stream, p, work_.views);

    for (; work_.first < p.tokens; work_.first += round_) {
      work_.count = std::min(round_, p.tokens - work_.first);
      if (work_.first > 0) pool({}, work_.count, stream);
      choose(stream);
    }
  }

  // `paged` is the problem that this one scores for.
  void run(const SelectEntries& paged, Stream stream) {
    for (; work_.first < p.tokens; work_.first += round_) {
      work_.count = std::min(round_, p.tokens - work_.first);
      const Grid grid{dim3(ceil_div(work_.count * round_up(p.heads, kQuad), Team::kPerBlock)), Team::kThreads,
                      Team::shared_bytes(p.head_size)};
      visit_half(p.type, [&]<class T>(T) { launch(paged_queries_kernel<T>, grid, stream, paged, p, work_); });
      choose(stream);
    }
  }

 private:
  // The longest request might have all the tokens.
  int count_workers() const {
    if (!p.pools_all && p.tokens <= int64_t{kMaxFusedTokens} * p.batch) return 1;
    const int entries = p.pools_all ? p.capacity : p.tokens / p.ratio;
    return std::clamp(16 * properties().multiprocessors / p.batch, 1, entries / Team::kPerBlock + 1);
  }

  void pool(Duties duties, int queries, Stream stream) const {
    const int blocks =
        duties.workers * p.batch + ceil_div(queries * round_up(p.heads, kQuad), Team::kPerBlock);
    visit_float(p.type, [&]<class T>(T) {
      launch(pool_kernel<T>, {dim3(blocks), Team::kThreads, Team::shared_bytes(p.head_size)}, stream, p,
             work_, duties);
    });
  }

  void choose(Stream stream) const {
    const int tile = std::min(ceil_div(p.tokens, p.batch), kWarp);
    const Grid grid{
        dim3(ceil_div(p.capacity, kScoreWarps * entries_per_warp(work_.dim)), ceil_div(work_.count, tile)),
        kScoreWarps * kWarp};
    visit_float(p.entry_type, [&]<class T>(T) {
      launch(work_.dim == 128 ? score_kernel<T, 128> : score_kernel<T, kMaxIndexHeadSize>, grid, stream, p,
             work_, tile);
    });
    launch(best_entries_kernel, {dim3(work_.count), kScanThreads, BestEntries::shared_bytes(p.kept)}, stream,
           p, work_);
  }

  Indexer p;
  Workspace space_;
  IndexerWork work_;
  int32_t* spans_;
  int round_ = 0;  // tokens
};

}  // namespace

int64_t workspace_bytes(const Indexer& problem) { return Steps(problem, nullptr).bytes(); }

void select(const Indexer& p, void* workspace, Stream stream) {
  const PendingTokens& pending = p.pending;
  require_vector_aligned(p.query, p.key, p.gate, p.query_norm, p.key_norm, p.bias, p.entries,
                         pending.past_keys, pending.past_gates, pending.keys, pending.gates,
                         p.capture.output);
  Steps(p, workspace).run(stream);
}

void run(const SelectEntries& p, const Scratch& scratch, Stream stream) {
  require_vector_aligned(p.query.data, p.query_norm, p.entries.data);
  const Indexer scoring{.gated = !p.lists_tokens,
                        .ratio = p.entries.ratio,
                        .kept = p.kept,
                        .scale = 1,
                        .type = p.type,
                        .batch = p.batch.sequences,
                        .tokens = p.batch.tokens,
                        .heads = p.heads,
                        .head_size = p.entries.size,
                        .entries = p.entries.data,
                        .entry_type = p.type,
                        .capacity = p.entries.capacity(),
                        .paged = p.entries,
                        .indices = p.selection.indices,
                        .width = p.selection.width,
                        .counts = p.selection.counts};
  Steps(scoring, scratch(workspace_bytes(scoring))).run(p, stream);
}

}  // namespace spillway::cuda
