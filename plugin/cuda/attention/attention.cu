// Chooses an attention kernel and its splits, and runs what comes before and after it.
#include <algorithm>

#include "base/variants.h"
#include "cuda/attention/decode.cuh"
#include "cuda/attention/latent_warps.cuh"
#include "cuda/attention/staging.h"
#include "cuda/attention/warpgroups.cuh"
#include "cuda/attention/warps.cuh"
#include "cuda/attention/wide_warpgroups.cuh"

namespace spillway::cuda {
namespace {

constexpr int kMaxDecodeRows = 32, kMaxPrefillHeadSize = 256;

constexpr int kPlacingThreads = 128;

// What precedes the attention. A token has `kv_items` for its keys and then its values, and `query_items` for
// its queries, a few heads each. An item is one head's lanes, and both counts fill whole warps.
struct Placing {
  unsigned kv_items, query_items;
  unsigned* cleared;  // set to 0, unless it is null
};

template <class T, int kDim>
__global__ void __launch_bounds__(kPlacingThreads, kDim > 256 ? 4 : 8)
    place_kernel(const __grid_constant__ Attention p, const Placing placing) {
  const unsigned items = max(placing.kv_items + placing.query_items, 1u),
                 index = thread_item() / kHeadLanes<kDim>;
  const int token = index / items, item = index % items;
  await_previous();
  if (placing.cleared && thread_item() == 0) *placing.cleared = 0;
  if (placing.kv_items + placing.query_items == 0) return;
  const Sequence sequence(
      p, p.lengths.starts ? find_entry(p, [&](int, int start) { return start <= token; }) : blockIdx.y);
  const int own = token - sequence.first;
  const bool exists = own >= 0 && own < sequence.tokens;
  if (item < placing.kv_items) {
    const bool is_value = item >= p.kv_heads;
    return place_head<T, kDim>(p, sequence,
                               {is_value ? Part::value : Part::key, own, item - is_value * p.kv_heads,
                                exists && item < 2 * p.kv_heads});
  }
  const unsigned group = p.heads / p.kv_heads, per_group = ceil_div(group, unsigned{kQueriesAtOnce});
  const int kv_head = (item - placing.kv_items) / per_group;
  const int first = (item - placing.kv_items) % per_group * kQueriesAtOnce;
  place_queries<T, kDim>(p, sequence,
                         {Part::query, own, int(kv_head * group + first), exists && kv_head < p.kv_heads},
                         min(int(group) - first, kQueriesAtOnce));
}

int grid_entries(const Attention& p) { return p.lengths.starts ? 1 : p.batch; }
int64_t count_heads(const Attention& p) { return int64_t{grid_entries(p)} * p.tokens * p.heads; }

// Of an entry, on average.
int entry_rows(const Attention& p) {
  return ceil_div(p.tokens, p.lengths.starts ? p.batch : 1) * (p.heads / p.kv_heads);
}

bool has_few_rows(const Attention& p) { return entry_rows(p) <= kMaxDecodeRows; }

template <class Tiles>
bool has_warpgroups_for() {
  return properties().has_warpgroups && properties().shared_bytes > Tiles::kSharedBytes;
}

template <int kDim = 64, class Body>
void visit_separate_tiles(const Attention& p, Body&& body) {
  if constexpr (kDim <= kMaxPrefillHeadSize) {
    if (std::max(p.head_size, p.value_size) > kDim) return visit_separate_tiles<2 * kDim>(p, body);
    if (!has_few_rows(p))
      return properties().has_warpgroups ? body(WarpgroupTiles<kDim>{}) : body(WarpTiles<kDim>{});
  } else if (!has_few_rows(p) && has_warpgroups_for<WideWarpgroupTiles<false>>()) {
    return body(WideWarpgroupTiles<false>{});
  }
  body(DecodeTiles<kDim>{});
}

template <class Body>
void visit_tiles(const Attention& p, Body&& body) {
  using Wide = WideWarpgroupTiles<true>;
  if (!p.latent.used) return visit_separate_tiles(p, body);
  !has_few_rows(p) && has_warpgroups_for<Wide>() ? body(Wide{}) : body(LatentWarpTiles{});
}

// Enough splits to fill the device. The lengths are not known here, so the cache's capacity stands for them.
template <class Tiles>
dim3 attend_blocks(const Attention& p) {
  const int tiles = ceil_div(entry_rows(p), Tiles::kRows);
  const int64_t seen =
      p.scoring.causal ? int64_t{p.scoring.window} + p.scoring.ahead + p.tokens - 1 : kMaxAttentionLength;
  const int64_t useful =
      ceil_div(std::min<int64_t>(p.present.capacity, seen), Tiles::kKeys * Tiles::kMinSplitTiles);
  const int64_t wanted = Tiles::kBlocksPerMultiprocessor * properties().multiprocessors /
                         (int64_t{tiles} * p.kv_heads * p.batch);
  const int64_t all =
      p.lengths.starts ? first_tile(p.batch, p.tokens, p.heads / p.kv_heads, Tiles::kRows) : tiles;
  return dim3(narrow<int>(all * p.kv_heads, "the number of thread blocks"),
              std::clamp<int64_t>(std::min(wanted, useful), 1, kMaxSplits), grid_entries(p));
}

template <class T, int kDim>
void place_heads(const Attention& p, bool keys, bool queries, unsigned* cleared, Stream stream) {
  constexpr int kItemsAWarp = kWarp / kHeadLanes<kDim>;
  const int per_group = ceil_div(p.heads / p.kv_heads, kQueriesAtOnce);
  const unsigned kv_items = keys ? round_up(2 * p.kv_heads, kItemsAWarp) : 0;
  const unsigned query_items = queries ? round_up(per_group * p.kv_heads, kItemsAWarp) : 0;
  const int64_t threads = int64_t{p.tokens} * (kv_items + query_items) * kHeadLanes<kDim>;
  const int blocks = narrow<int>(ceil_div(threads, kPlacingThreads), "the number of thread blocks");
  const Grid grid{dim3(std::max(blocks, cleared ? 1 : 0), grid_entries(p)), kPlacingThreads};
  launch(place_kernel<T, kDim>, grid, stream, p, Placing{kv_items, query_items, cleared});
}

// Queries that change wait in the output. A block reads its own before it, or the merge, overwrites them.
template <class T, class Tiles>
void place_tokens(Attention& p, unsigned* cleared, Stream stream) {
  const bool changes = p.rotary.pairs > 0 || p.query.norm_weight || p.quantization.type != CacheType::plain;
  const bool queries = changes && !std::is_same_v<Tiles, DecodeTiles<Tiles::kDim>>;
  const bool keys = p.key.data && (!has_few_rows(p) || p.pages.slots);
  place_heads<T, Tiles::kDim>(p, keys, queries, cleared, stream);
  if (queries) p.query = {p.output, p.output_strides};
  if (keys) p.key.data = nullptr;
}

// Whether there are more shares than blocks at a time, which then count those that they take.
template <class Tiles>
bool has_queue(dim3 shares) {
  return std::is_same_v<Tiles, WarpgroupTiles<Tiles::kDim>> && shares.y == 1 &&
         int64_t{shares.x} * shares.z > properties().multiprocessors;
}

// Latent queries are rotated into the start of the workspace.
int64_t rotated_bytes(const Attention& p) {
  return p.latent.used ? round_up(count_heads(p) * 2 * p.rotary.pairs * size_of(p.type), 256) : 0;
}

template <class T>
void place_latent_tokens(Attention& p, void* workspace, Stream stream) {
  launch(place_latent_kernel<T>,
         {dim3(p.tokens, 1 + ceil_div(p.heads * p.rotary.pairs, kPlaceLatentItems)), kPlaceLatentThreads},
         stream, p, static_cast<T*>(workspace));
  const int size = 2 * p.rotary.pairs;
  p.latent.rotating = {workspace, Strides::by_token(0, p.heads * size, size)};
}

template <class T, class Tiles>
void attend_with(Attention p, uint8_t* workspace, Stream stream) {
  const dim3 shares = attend_blocks<Tiles>(p);
  unsigned* const taken = has_queue<Tiles>(shares) ? reinterpret_cast<unsigned*>(workspace) : nullptr;
  if constexpr (Tiles::kDim == kMaxLatentSize) {
    place_latent_tokens<T>(p, workspace, stream);
  } else {
    place_tokens<T, Tiles>(p, taken, stream);
  }
  Grid grid{shares, Tiles::kBlockThreads, Tiles::kSharedBytes};
  Partials partials{.splits = static_cast<int>(shares.y)};
  if (partials.splits > 1) {
    partials.output = reinterpret_cast<float*>(workspace + rotated_bytes(p));
    partials.softmax =
        reinterpret_cast<Softmax*>(partials.output + count_heads(p) * partials.splits * p.value_size);
  }
  const auto run = [&](const char* name, auto kernel, auto... more) {
    note_variant(name);
    launch(kernel, grid, stream, p, partials, more...);
  };
  if constexpr (std::is_same_v<Tiles, WideWarpgroupTiles<Tiles::kDim == kMaxLatentSize>>) {
    run("wide_warpgroups", wide_warpgroups_kernel<T, Tiles>);
  } else if constexpr (std::is_same_v<Tiles, LatentWarpTiles>) {
    using enum DecodeCase;
    run("latent_warps",
        decode_case(p) == mapped ? latent_warps_kernel<T, mapped> : latent_warps_kernel<T, any>);
  } else if constexpr (std::is_same_v<Tiles, WarpgroupTiles<Tiles::kDim>>) {
    const int count = narrow<int>(int64_t{shares.x} * shares.z, "the number of thread blocks");
    grid.blocks = dim3(taken ? properties().multiprocessors : count, shares.y);
    run("warpgroups", attend_with_warpgroups_kernel<T, Tiles>, ShareQueue{shares.x, shares.z, taken});
  } else if constexpr (std::is_same_v<Tiles, WarpTiles<Tiles::kDim>>) {
    run("many_rows", attend_with_warps_kernel<T, Tiles>);
  } else {
    run("few_rows", choose_decode_kernel<T, Tiles>(p));
  }
  if (partials.splits > 1) merge_splits(partials, p.type, p.output, count_heads(p), p.value_size, stream);
}

// A sliding cache takes its step in a copy with room for it, at the start of the workspace.
int64_t make_room(Attention& p, void* workspace) {
  if (!p.lengths.sliding) return 0;
  const int capacity = p.lengths.sliding + p.tokens;
  const Strides strides = Strides::by_head(p.kv_heads, capacity, p.head_size);
  const int64_t bytes = round_up(p.batch * strides.entry * p.quantization.bits / 8, 256);
  p.present = {workspace, reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(workspace) + bytes), capacity,
               strides};
  return 2 * bytes;
}

void fill_present(const Attention& p, Stream stream) {
  const auto copy = [&](const void* past, void* present) {
    if (past == present) return HeadCopy{};
    const int cleared = p.lengths.sliding ? 0 : p.present.capacity - p.past.capacity;
    return HeadCopy{past,    present,    p.past.strides,  p.present.strides,
                    nullptr, p.kv_heads, p.past.capacity, cleared};
  };
  const HeadCopy both[] = {copy(p.past.keys, p.present.keys), copy(p.past.values, p.present.values)};
  copy_heads(both, p.type, p.quantization.bits, p.batch, p.head_size, stream);
}

}  // namespace

int64_t workspace_bytes(const Attention& problem) {
  Attention p = problem;
  const int64_t room = make_room(p, nullptr) + rotated_bytes(p);
  int64_t bytes = 0;
  visit_tiles(p, [&]<class Tiles>(Tiles) {
    const dim3 shares = attend_blocks<Tiles>(p);
    if (shares.y > 1) bytes = count_heads(p) * shares.y * (p.value_size * sizeof(float) + sizeof(Softmax));
    if (has_queue<Tiles>(shares)) bytes = sizeof(unsigned);
  });
  return room + bytes;
}

void attend(const Attention& problem, void* workspace, Stream stream) {
  Attention p = problem;
  require_vector_aligned(p.query.data, p.key.data, p.value.data, p.query.norm_weight, p.key.norm_weight,
                         p.rotary.cos, p.rotary.sin, p.past.keys, p.past.values, p.present.keys,
                         p.present.values, p.output);
  if (p.pages.table) {  // exact for places under 2^30
    p.pages.shift = 30 + std::bit_width(unsigned(p.pages.size - 1));
    p.pages.multiplier = (uint64_t{1} << p.pages.shift) / p.pages.size + 1;
  }
  uint8_t* const rest = static_cast<uint8_t*>(workspace) + make_room(p, workspace);
  if (p.lengths.last) fill_present(p, stream);
  visit_half(p.type, [&]<class T>(T) {
    visit_tiles(p, [&]<class Tiles>(Tiles) { attend_with<T, Tiles>(p, rest, stream); });
  });
  if (p.lengths.sliding) slide_cache(p, problem.present, stream);
}

Heads prepare_queries(Attention p, void* memory, Stream stream) {
  p.output = memory;
  visit_half(p.type, [&]<class T>(T) {
    visit_separate_tiles(
        p, [&]<class Tiles>(Tiles) { place_heads<T, Tiles::kDim>(p, false, true, nullptr, stream); });
  });
  return {memory, p.output_strides};
}

}  // namespace spillway::cuda
