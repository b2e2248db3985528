// Chooses the tiles and splits of a sparse attention, and launches its kernels.
#include <algorithm>

#include "cuda/attention/sparse/gather.cuh"
#include "cuda/attention/sparse/new_tokens.cuh"
#include "cuda/attention/sparse/workspace.h"

namespace spillway::cuda {
namespace {

int all_tokens(const Attention& p) { return p.tokens * (p.lengths.starts ? 1 : p.batch); }

template <class Body>
auto visit_tiles(int head_size, Body&& body) {
  return head_size <= 128   ? body(GatherTiles<128>{})
         : head_size <= 256 ? body(GatherTiles<256>{})
                            : body(GatherTiles<512>{});
}

// Enough splits to fill the device. The counts are not known here, so their bounds stand for them.
Grid gather_grid(const SparseAttention& s) {
  const Attention& p = s.dense;
  return visit_tiles(p.head_size, [&]<class Tiles>(Tiles) {
    const int head_tiles = p.kv_heads * ceil_div(p.heads / p.kv_heads, Tiles::kRows);
    const int window =
        !s.local ? 0 : std::min(p.present.capacity, p.scoring.causal ? p.scoring.window : INT_MAX);
    const int64_t useful = ceil_div(window, Tiles::kKeys) + ceil_div(s.width, Tiles::kKeys);
    const int64_t wanted = Tiles::kBlocksPerMultiprocessor * properties().multiprocessors /
                           (int64_t{all_tokens(p)} * head_tiles);
    return Grid{dim3(all_tokens(p), head_tiles, std::clamp<int64_t>(std::min(wanted, useful), 1, kMaxSplits)),
                Tiles::kThreads, Tiles::kSharedBytes};
  });
}

// Queries wait in the output. A block reads its own before it, or the merge, overwrites them.
SparseWork divide(const SparseAttention& s, Workspace& space) {
  const Attention& p = s.dense;
  const int64_t heads = int64_t{all_tokens(p)} * p.heads;
  const bool quantized = s.cache_type == DType::i8;
  SparseWork work{.type = quantized ? s.table_type : s.cache_type};
  work.queries[0] = work.queries[1] = {p.output, space.take<float>(heads)};
  if (quantized && s.selects_auxiliary)
    work.queries[1] = {space.take<__half>(heads * p.head_size), space.take<float>(heads)};
  work.findings = space.take<int32_t>(all_tokens(p));
  const int splits = gather_grid(s).blocks.z, kept = splits > 1 ? splits : 0;
  work.partials = {space.take<Softmax>(heads * kept), space.take<float>(heads * kept * p.head_size), splits};
  return work;
}

}  // namespace

int64_t workspace_bytes(const SparseAttention& s) {
  Workspace space(nullptr);
  divide(s, space);
  return space.bytes();
}

void attend(const SparseAttention& s, void* workspace, Stream stream) {
  const Attention& p = s.dense;
  require_vector_aligned(p.query.data, p.key.data, p.value.data, p.query.norm_weight, p.key.norm_weight,
                         p.present.keys, p.present.values, s.auxiliary.keys, s.auxiliary.values, p.output);
  Workspace space(workspace);
  const SparseWork work = divide(s, space);
  const Grid grid{dim3(all_tokens(p), ceil_div(p.heads + 2 * p.kv_heads, Team::kPerBlock) + s.validates),
                  Team::kThreads,
                  std::max(Team::shared_bytes(p.head_size), s.validates ? bitmap_bytes(s) : 0)};
  visit_half(s.table_type, [&]<class T>(T) { launch(new_tokens_kernel<T>, grid, stream, s, work); });
  visit_half(work.type, [&]<class T>(T) {
    visit_tiles(p.head_size, [&]<class Tiles>(Tiles) {
      launch(gather_kernel<T, Tiles>, gather_grid(s), stream, s, work);
    });
  });
  if (work.partials.splits > 1)
    merge_splits(work.partials, s.table_type, p.output, all_tokens(p) * p.heads, p.head_size, stream);
}

}  // namespace spillway::cuda
