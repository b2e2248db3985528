// The query heads that share a key-value head are the rows of one matrix, ordered by token and then by head.
// A block takes some of those rows and a split of their keys; merge_kernel joins the splits.
#include <algorithm>
#include <bit>

#include "cuda/attention_core.cuh"
#include "cuda/attention_inputs.cuh"

namespace spillway::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kSplitsPerLane = 4, kMaxSplits = kSplitsPerLane * kWarp;
constexpr int kMaxDecodeRows = 32;

// In decode the warps share 16 rows and divide the output's columns, and the kernel prepares the new tokens
// itself. In prefill they divide the rows, and place_kernel has run. Heads are padded with zeros to kDim.
template <int kHeadDim, bool kIsDecode>
struct Tiling {
  static constexpr int kDim = kHeadDim;
  static constexpr bool kDecode = kIsDecode;
  static constexpr int kStack = kDecode || kDim > 128 ? 1 : 2;
  static constexpr int kRows = kDecode ? 16 : kWarps * kStack * 16;
  static constexpr int kColumns = kDecode ? kDim / kWarps : kDim;
  static constexpr int kKeys = kDim > 128 ? 32 : 64;
  static constexpr int kMinSplitTiles = kDecode ? 1 : 4;
  static constexpr int kSlots = kDecode ? 5 : 2;  // a ring, through which tiles of keys and values alternate
  static constexpr int kSharedBytes =
      (kRows + kSlots * kKeys) * SharedTile<__half, kDim>::kPitch * sizeof(__half);
  static_assert(kSharedBytes <= 99 << 10);
};

// For each head of each token, and then each split. A split with a sum of zero leaves its output unwritten.
struct Partials {
  Softmax* softmax;
  float* output;  // [head_size] each
  int splits;
};

// One block's rows and keys.
template <class Tiles>
struct Share {
  int kv_head, group, first_row, rows;
  KeyRange keys, unmasked;  // every row sees the latter

  __device__ Share(const Attention& p, const Sequence& sequence)
      : kv_head(blockIdx.x % p.kv_heads), group(p.heads / p.kv_heads) {
    first_row =
        (gridDim.x - 1 - blockIdx.x) / p.kv_heads * Tiles::kRows;  // those with the most keys start first
    rows = min(p.tokens * group - first_row, Tiles::kRows);
    const KeyRange first = sequence.visible(p.scoring, token(0)),
                   last = sequence.visible(p.scoring, token(rows - 1));
    const int tiles = ceil_div(last.end - first.begin, Tiles::kKeys);
    const int length = max(ceil_div(unsigned(tiles), gridDim.y), Tiles::kMinSplitTiles) * Tiles::kKeys;
    const int begin = min(first.begin + int(blockIdx.y) * length, last.end);
    keys = {begin, begin + min(length, last.end - begin)};
    unmasked = {last.begin, first.end};
  }

  __device__ int token(int row) const { return unsigned(first_row + row) / group; }
  __device__ int head(int row) const { return kv_head * group + unsigned(first_row + row) % group; }
};

// Decode is short enough for the cache's latency to matter, so its first tiles are fetched while the previous
// kernel runs. The length may be stale here; nothing but these hints depends on it.
template <class T, class Tiles>
__device__ void prefetch_cache(const Attention& p) {
  constexpr int kLine = 128 / sizeof(T);
  const Share<Tiles> share(p, Sequence(p, blockIdx.z, __ldcv(p.last + blockIdx.z)));
  const int64_t start = cache_offset(p, blockIdx.z, share.kv_head, share.keys.begin);
  const int elements = min(share.keys.end - share.keys.begin, 2 * Tiles::kKeys) * p.head_size;
  for (int i = threadIdx.x * kLine; i < elements; i += kThreads * kLine) {
    prefetch(static_cast<const T*>(p.present.keys) + start + i);
    prefetch(static_cast<const T*>(p.present.values) + start + i);
  }
  for (const void* weight : {p.query.norm_weight, p.key.norm_weight}) {
    if (weight && threadIdx.x * kLine < p.head_size)
      prefetch(static_cast<const T*>(weight) + threadIdx.x * kLine);
  }
}

// Appends the new tokens among a block's keys. Blocks that share a key all write the same bits.
template <class T, class Tiles>
__device__ void append_share(const Attention& p, const Sequence& sequence, const Share<Tiles>& share) {
  constexpr int kLanes = Tiles::kDim / kChunk;
  const int first = max(share.keys.begin - sequence.past, 0),
            count = 2 * (share.keys.end - sequence.past - first);
  for (int done = 0; done < count; done += kThreads / kLanes) {
    const int i = done + threadIdx.x / kLanes;
    place_head<T, Tiles::kDim>(p, sequence,
                               {i % 2 ? Part::value : Part::key, first + i / 2, share.kv_head, i < count});
  }
}

// Rows of a product are independent, so the tile's rows beyond the share's may hold anything.
template <class T, class Tiles>
__device__ void stage_queries(const Attention& p, const Sequence& sequence, const Share<Tiles>& share,
                              SharedTile<T, Tiles::kDim> tile) {
  constexpr int kLanes = Tiles::kDim / kChunk;
  const int column = threadIdx.x % kLanes * kChunk;
#pragma unroll 1
  for (int done = 0; done < share.rows; done += kThreads / kLanes) {
    const int row = done + threadIdx.x / kLanes;
    const HeadIndex index{Part::query, share.token(row), share.head(row), row < share.rows};
    if constexpr (Tiles::kDecode) {
      store_vector(tile.at(row, column), read_head<T, Tiles::kDim>(p, sequence, index));
    } else {
      const int64_t token = int64_t{sequence.entry} * p.tokens + index.token;
      const T* head = static_cast<const T*>(p.query.data) + token * p.query.stride + index.head * p.head_size;
      copy_async(tile.at(row, column), head + column, index.exists && column < p.head_size ? 16 : 0);
    }
  }
}

template <class T, class Tiles>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    attend_kernel(const __grid_constant__ Attention p, const Partials partials) {
  constexpr int kKeys = Tiles::kKeys, kSlots = Tiles::kSlots;
  using Rows = AttentionRows<T, Tiles::kDim, Tiles::kStack, kKeys, Tiles::kColumns>;
  extern __shared__ uint4 shared[];
  const SharedTile<T, Tiles::kDim> queries{reinterpret_cast<T*>(shared)}, ring = queries.from(Tiles::kRows);
  const int warp = threadIdx.x / kWarp;
  const int warp_row = Tiles::kDecode ? 0 : warp * Tiles::kStack * 16;
  const int warp_column = Tiles::kDecode ? warp * Tiles::kColumns : 0;

  if constexpr (Tiles::kDecode) prefetch_cache<T, Tiles>(p);
  await_previous();
  const Sequence sequence = read_sequence(p, blockIdx.z);
  const Share<Tiles> share(p, sequence);
  const int begin = share.keys.begin, end = share.keys.end;

  // Step 2i of the ring is the i-th tile of keys, and step 2i + 1 its values.
  const int64_t origin = cache_offset(p, sequence.entry, share.kv_head, 0);
  const auto fetch = [&](int slot, int first_key, bool values) {
    const T* from = static_cast<const T*>(values ? p.present.values : p.present.keys) + origin;
    if (first_key < end) {
      copy_tile<kKeys, kThreads>(ring.from(slot * kKeys), from + int64_t{first_key} * p.head_size,
                                 p.head_size, end - first_key, p.head_size);
    }
    commit_copies();
  };
  const auto fill_ring = [&] {
#pragma unroll 1
    for (int step = 0; step < kSlots - 1; ++step) fetch(step, begin + step / 2 * kKeys, step % 2);
  };
  // Waits for a step, and refills the slot of the one before.
  int slot = kSlots - 1;
  const auto next_tile = [&](int first_key, bool values) {
    const int ahead = values + kSlots - 1;
    await_copies<kSlots - 2>();
    __syncthreads();
    fetch(slot, first_key + ahead / 2 * kKeys, ahead % 2);
    slot = slot == kSlots - 1 ? 0 : slot + 1;
    return ring.from(slot * kKeys);
  };

  if (begin < end) {
    if constexpr (Tiles::kDecode) {
      if (end > sequence.past) {
        append_share<T>(p, sequence, share);
        __syncthreads();
      }
      fill_ring();
    }
    stage_queries(p, sequence, share, queries);
    if constexpr (!Tiles::kDecode) fill_ring();  // whose first batch of copies includes the queries
  }

  const Scoring& scoring = p.scoring;
  Rows rows;
#pragma unroll
  for (int i = 0; i < Rows::kRows; ++i) {
    rows.start(i, {kNoScore, 0});
    if (scoring.has_sink && blockIdx.y == 0) {
      const float sink =
          scoring.sink ? float(static_cast<const T*>(scoring.sink)[share.head(warp_row + rows.row(i))]) : 0;
      rows.start(i, {fmaxf(sink * kLog2E, kNoScore), 1});
    }
  }

#pragma unroll 1
  for (int first_key = begin; first_key < end; first_key += kKeys) {
    rows.score(queries.from(warp_row), next_tile(first_key, false));
    if (scoring.softcap > 0) {
      const float rate = __fdividef(2 * kLog2E * scoring.scale, scoring.softcap);
#pragma unroll
      for (int i = 0; i < Rows::kRows; ++i) {
        rows.each_score(
            i, [&](float& score, int) { score = 1 - __fdividef(2, fast_exp2(score * rate) + 1); });  // tanh
      }
    }
    if (first_key < share.unmasked.begin || first_key + kKeys > share.unmasked.end) {
#pragma unroll
      for (int i = 0; i < Rows::kRows; ++i) {
        const KeyRange seen = sequence.visible(scoring, share.token(warp_row + rows.row(i)));
        rows.each_score(i, [&](float& score, int key) {
          if (unsigned(first_key - seen.begin + key) >= unsigned(seen.end - seen.begin)) score = -INFINITY;
        });
      }
    }
    rows.weigh(kLog2E * (scoring.softcap > 0 ? scoring.softcap : scoring.scale));
    rows.accumulate(next_tile(first_key, true).from(0, warp_column));
  }
  rows.finish();

#pragma unroll
  for (int i = 0; i < Rows::kRows; ++i) {
    const int row = warp_row + rows.row(i), columns = p.head_size - warp_column;
    if (row >= share.rows) continue;
    const int64_t head = (int64_t{sequence.entry} * p.tokens + share.token(row)) * p.heads + share.head(row);
    const Softmax state = rows.softmax[i];
    if (partials.splits == 1) {
      T* to = static_cast<T*>(p.output) + head * p.head_size + warp_column;
      const float factor = state.sum == 0 ? 0 : __fdividef(1, state.sum);
      rows.each_output(i, [&](float x, float y, int column) {
        if (column < columns) *reinterpret_cast<uint32_t*>(to + column) = pack<T>(x * factor, y * factor);
      });
      continue;
    }
    const int64_t index = head * partials.splits + blockIdx.y;
    if (warp_column + rows.first_column() == 0) partials.softmax[index] = state;
    if (state.sum == 0) continue;
    float* to = partials.output + index * p.head_size + warp_column;
    rows.each_output(i, [&](float x, float y, int column) {
      if (column < columns) *reinterpret_cast<float2*>(to + column) = {x, y};
    });
  }
}

// Neighbouring lanes, 2^`lane_bits` of them, join the splits of one chunk of the output.
template <class T>
__global__ void merge_kernel(const Partials partials, T* output, int chunks, int head_size, int lane_bits) {
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1), chunk = thread_item() >> lane_bits;
  const int head = chunk / (head_size / kChunk), column = chunk * kChunk - head * head_size;
  await_previous();

  Softmax states[kSplitsPerLane];
  Vector<float, kChunk> parts[kSplitsPerLane] = {};
  const int first = head * partials.splits + lane;
  float peak = kNoScore;
#pragma unroll
  for (int i = 0; i < kSplitsPerLane; ++i) {
    const bool exists = chunk < chunks && lane + i * lanes < partials.splits;
    states[i] = exists ? partials.softmax[first + i * lanes] : Softmax{kNoScore, 0};
  }
#pragma unroll
  for (int i = 0; i < kSplitsPerLane; ++i) {
    const float* from = partials.output + int64_t{first + i * lanes} * head_size + column;
    if (states[i].sum != 0) parts[i] = load_vector<kChunk>(from);
    peak = fmaxf(peak, states[i].peak);
  }
  for (int step = 1; step < lanes; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));

  float sum = 0, total[kChunk] = {};
#pragma unroll
  for (int i = 0; i < kSplitsPerLane; ++i) {
    const float weight = fast_exp2(states[i].peak - peak);
    sum += weight * states[i].sum;
    for (int j = 0; j < kChunk; ++j) total[j] += weight * parts[i].at[j];
  }
  for (int step = 1; step < lanes; step *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, step);
    for (float& x : total) x += __shfl_xor_sync(kAllLanes, x, step);
  }
  if (lane != 0 || chunk >= chunks) return;
  Vector<T> result;
  for (int j = 0; j < kChunk; ++j) result.at[j] = sum == 0 ? 0 : __fdividef(total[j], sum);
  store_vector(output + int64_t{chunk} * kChunk, result);
}

// Places each token's keys and values, and then `queries` of its query heads. A batch entry is a row of
// blocks.
template <class T, int kDim>
__global__ void place_kernel(const __grid_constant__ Attention p, int queries) {
  const unsigned item = thread_item() / (kDim / kChunk), heads = 2 * p.kv_heads + queries;
  const int token = item / heads, head = item % heads, part = min(head / p.kv_heads, 2);
  await_previous();
  place_head<T, kDim>(p, read_sequence(p, blockIdx.y),
                      {part == 0   ? Part::key
                       : part == 1 ? Part::value
                                   : Part::query,
                       token, head - part * p.kv_heads, token < p.tokens});
}

// Copies runs of `old_length` vectors to runs of `length`, and clears the rest.
__global__ void extend_kernel(const uint4* past, uint4* present, int64_t old_length, int64_t length,
                              int64_t count) {
  const int64_t item = thread_item(), run = item / length, index = item - run * length;
  await_previous();
  if (item < count) present[item] = index < old_length ? past[run * old_length + index] : uint4{};
}

void extend_cache(const Attention& p, const void* past, void* present, Stream stream) {
  if (past == present) return;
  const int64_t chunks = p.head_size / kChunk, length = p.present.capacity * chunks;
  const int64_t count = length * p.batch * p.kv_heads;
  launch(extend_kernel, thread_per_item(count), stream, static_cast<const uint4*>(past),
         static_cast<uint4*>(present), p.past.capacity * chunks, length, count);
}

template <class Body>
void visit_tiling(const Attention& p, Body&& body) {
  const auto with = [&]<int kDim>(Tiling<kDim, true> decode) {
    p.tokens*(p.heads / p.kv_heads) <= kMaxDecodeRows ? body(decode) : body(Tiling<kDim, false>{});
  };
  if (p.head_size <= 64) return with(Tiling<64, true>{});
  if (p.head_size <= 128) return with(Tiling<128, true>{});
  with(Tiling<kMaxHeadSize, true>{});
}

// Enough splits to fill the device. The length is not known here, so the cache's capacity stands for it.
template <class Tiles>
dim3 attend_blocks(const Attention& p) {
  const int blocks = ceil_div(p.tokens * (p.heads / p.kv_heads), Tiles::kRows) * p.kv_heads;
  const int64_t reach = std::min<int64_t>(p.present.capacity, int64_t{p.scoring.window} + p.tokens - 1);
  const int64_t wanted =
      kBlocksPerMultiprocessor * properties().multiprocessors / (int64_t{blocks} * p.batch);
  const int64_t useful = ceil_div(reach, Tiles::kKeys * Tiles::kMinSplitTiles);
  return dim3(blocks, std::clamp<int64_t>(std::min(wanted, useful), 1, kMaxSplits), p.batch);
}

int64_t count_heads(const Attention& p) { return int64_t{p.batch} * p.tokens * p.heads; }

template <class T, class Tiles>
void attend_with(Attention p, void* workspace, Stream stream) {
  if constexpr (!Tiles::kDecode) {
    // Queries that change wait in the output. A block reads its own before it, or the merge, overwrites them.
    const int queries = p.rotary.pairs > 0 || p.query.norm_weight ? p.heads : 0;
    Grid grid = thread_per_item(int64_t{p.tokens} * (2 * p.kv_heads + queries) * (Tiles::kDim / kChunk));
    grid.blocks.y = p.batch;
    launch(place_kernel<T, Tiles::kDim>, grid, stream, p, queries);
    if (queries > 0) p.query = {p.output, p.heads * p.head_size};
  }
  const dim3 blocks = attend_blocks<Tiles>(p);
  Partials partials{.splits = static_cast<int>(blocks.y)};
  if (partials.splits > 1) {
    partials.output = static_cast<float*>(workspace);
    partials.softmax =
        reinterpret_cast<Softmax*>(partials.output + count_heads(p) * partials.splits * p.head_size);
  }
  launch(attend_kernel<T, Tiles>, {blocks, kThreads, Tiles::kSharedBytes}, stream, p, partials);
  if (partials.splits == 1) return;
  const int chunks = count_heads(p) * p.head_size / kChunk;  // few, or there would be no splits
  const int lane_bits = std::bit_width(unsigned(partials.splits - 1) / kSplitsPerLane);
  launch(merge_kernel<T>, thread_per_item(int64_t{chunks} << lane_bits), stream, partials,
         static_cast<T*>(p.output), chunks, p.head_size, lane_bits);
}

}  // namespace

int64_t workspace_bytes(const Attention& p) {
  int splits = 1;
  visit_tiling(p, [&]<class Tiles>(Tiles) { splits = attend_blocks<Tiles>(p).y; });
  return splits == 1 ? 0 : count_heads(p) * splits * (p.head_size * sizeof(float) + sizeof(Softmax));
}

void attend(const Attention& p, void* workspace, Stream stream) {
  require(vector_aligned(p.query.data, p.key.data, p.value.data, p.query.norm_weight, p.key.norm_weight,
                         p.rotary.cos, p.rotary.sin, p.past.keys, p.past.values, p.present.keys,
                         p.present.values, p.output),
          "every tensor must be aligned to ", kVectorBytes, " bytes");
  extend_cache(p, p.past.keys, p.present.keys, stream);
  extend_cache(p, p.past.values, p.present.values, stream);
  visit_half(p.type, [&]<class T>(T) {
    visit_tiling(p, [&]<class Tiles>(Tiles) { attend_with<T, Tiles>(p, workspace, stream); });
  });
}

}  // namespace spillway::cuda
