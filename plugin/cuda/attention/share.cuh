// One block's share of an attention, and all that it does besides the two products.
//
// The query heads that share a key-value head are the rows of one matrix, ordered by token and then by head.
// A block takes some of those rows and a split of their keys.
#pragma once

#include "cuda/attention/core.cuh"
#include "cuda/attention/inputs.cuh"
#include "cuda/attention/merge.cuh"

namespace spillway::cuda {

// In a packed batch, an entry's tiles of `rows` rows are numbered from here. That leaves a gap of at most
// one.
SPILLWAY_SHARED int first_tile(int entry, int start, int group, int rows) {
  return start * group / rows + entry;
}

// The last entry that has begun, where `begun(entry, start)` is true for the first few. A warp makes the
// call.
template <class Begun>
__device__ int find_entry(const Attention& p, Begun begun) {
  if (p.batch == 1) return 0;
  int count = 0;
  for (int entry = threadIdx.x % kWarp; entry < p.batch; entry += kWarp)
    count += begun(entry, min(unsigned(__ldcg(p.lengths.starts + entry)), unsigned(p.tokens)));
  return max(__reduce_add_sync(kAllLanes, count) - 1, 0);
}

// One of the `count` shares of an entry. A packed batch counts as one entry here.
struct ShareIndex {
  unsigned index, count, entry;
};

// `Tiles` gives kDim, kRows, kKeys and kMinSplitTiles. The block's first kThreads threads copy the tiles.
template <class T, class Tiles>
class Share {
  const Attention& p;
  const ShareIndex at_;
  const int group_ = p.heads / p.kv_heads;
  const int tile_ = (at_.count - 1 - at_.index) / p.kv_heads;  // those with the most keys start first

 public:
  using Copy = TileCopy<T, Tiles::kDim, Tiles::kKeys, Tiles::kThreads>;

  const Sequence sequence{p, !p.lengths.starts ? int(at_.entry) : find_entry(p, [&](int entry, int start) {
                            return first_tile(entry, start, group_, Tiles::kRows) <= tile_;
                          })};
  const int kv_head = at_.index % p.kv_heads;
  int rows;  // none if not positive
  KeyRange keys;

  // Where each block has one share.
  __device__ explicit Share(const Attention& problem) : Share(problem, {blockIdx.x, gridDim.x, blockIdx.z}) {}

  __device__ Share(const Attention& problem, ShareIndex at) : p(problem), at_(at) {
    const int own_tile =
        tile_ - (p.lengths.starts ? first_tile(sequence.entry, sequence.first, group_, Tiles::kRows) : 0);
    first_row_ = own_tile * Tiles::kRows;
    rows = own_tile < 0 ? 0 : min(sequence.tokens * group_ - first_row_, Tiles::kRows);
    const KeyRange first = sequence.visible(p.scoring, token(0)),
                   last = sequence.visible(p.scoring, token(rows - 1));
    const int tiles = ceil_div(last.end - first.begin, Tiles::kKeys);
    const int length = max(ceil_div(unsigned(tiles), gridDim.y), Tiles::kMinSplitTiles) * Tiles::kKeys;
    const int begin = min(first.begin + int(blockIdx.y) * length, last.end);
    keys = {begin, begin + min(length, last.end - begin)};
    unmasked_ = {last.begin, first.end};
  }

  // A packed batch may have entries that no block finds, so one block looks at all.
  __device__ void report_misfits() const {
    if (at_.index > 0 || blockIdx.y > 0) return;
    if (!p.lengths.starts) return sequence.report_misfit(p);
    for (int entry = threadIdx.x; entry < p.batch; entry += Tiles::kThreads)
      Sequence(p, entry).report_misfit(p);
  }

  // One look at all the share's pages spares a look for each tile. A warp makes the call.
  __device__ void survey_pages() {
    if (!may_lack_pages_ || keys.begin >= keys.end) return;
    const int32_t* const table = p.pages.table + int64_t{sequence.entry} * p.pages.per_entry;
    const int last = page_index(p.pages, keys.end - 1);
    bool lacks = false;
#pragma unroll 4
    for (int i = page_index(p.pages, keys.begin) + threadIdx.x % kWarp; i <= last; i += kWarp)
      lacks |= unsigned(table[i]) >= unsigned(p.pages.count);
    may_lack_pages_ = __any_sync(kAllLanes, lacks);
  }

  __device__ int tiles() const { return rows > 0 ? ceil_div(keys.end - keys.begin, Tiles::kKeys) : 0; }
  __device__ int token(int row) const { return unsigned(first_row_ + row) / group_; }
  __device__ int head(int row) const { return kv_head * group_ + unsigned(first_row_ + row) % group_; }

  // Starts copying a tile of keys or values, if the share has any from there on.
  template <class Tile>
  __device__ void fetch(Tile tile, int first_key, bool values) const {
    if (first_key < keys.end) Copy::start(p, sequence, kv_head, values, first_key, keys.end, tile);
  }

  // Asks L2 for the first keys and values, a thread a key. This may come before `await_previous`.
  __device__ void prefetch_keys(int most) const {
    if (rows <= 0 || threadIdx.x >= min(keys.end - keys.begin, most)) return;
    const int place = keys.begin + threadIdx.x, index = page_index(p.pages, place);
    const auto paged_offset = [&] {
      const int page = __ldcg(p.pages.table + int64_t{sequence.entry} * p.pages.per_entry + index);
      return offset_in_pages(p, page, kv_head, place - index * p.pages.size);
    };
    const int64_t offset = p.pages.table ? paged_offset() : cache_offset(p, sequence, kv_head, place);
    for (int column = 0; offset >= 0 && column < p.head_size; column += 1024 / p.quantization.bits) {
      prefetch(cache_address(p, false, offset + column));
      if (p.value_size == p.head_size) prefetch(cache_address(p, true, offset + column));
    }
  }

  // Starts copying queries that need no preparing. Rows of a product are independent, so the tile's other
  // rows may hold anything.
  template <class Tile>
  __device__ void fetch_queries(Tile tile) const {
    constexpr int kChunks = Tiles::kDim / kChunk;
    const int column = threadIdx.x % kChunks * kChunk;
#pragma unroll 1
    for (int row = threadIdx.x / kChunks; row < rows; row += Tiles::kThreads / kChunks) {
      const int64_t offset = p.query.strides(sequence.entry, head(row), sequence.first + token(row));
      copy_async(tile.at(row, column), static_cast<const T*>(p.query.data) + offset + column,
                 column < p.head_size ? 16 : 0);
    }
  }

  // `mine` are a warp's rows, from `warp_row` of the share on. Of warps that divide keys, one has the sink.
  template <class Rows>
  __device__ void start(Rows& mine, int warp_row, bool has_sink = true) const {
#pragma unroll
    for (int i = 0; i < Rows::kRows; ++i) {
      mine.start(i, {kNoScore, 0});
      if (!p.scoring.has_sink || !has_sink || blockIdx.y > 0) continue;
      const T* const sinks = static_cast<const T*>(p.scoring.sink);
      mine.start(i, {fmaxf(sinks ? float(sinks[head(warp_row + mine.row(i))]) * kLog2E : 0, kNoScore), 1});
    }
  }

  // Caps, biases and masks a tile's scores. Returns the factor that takes them to base 2.
  template <class Rows>
  __device__ __forceinline__ float adjust(Rows& mine, int warp_row, int first_key) const {
    const Scoring& scoring = p.scoring;
    float scale = scoring.scale * (p.quantization.type == CacheType::plain ? kLog2E : kLog2E / kQueryGain);
    const auto each_row = [&](auto body) {
#pragma unroll
      for (int i = 0; i < Rows::kRows; ++i) body(i, min(warp_row + mine.row(i), rows - 1));
    };
    if (scoring.softcap > 0) {
      const float rate = __fdividef(2 * scale, scoring.softcap);
      each_row([&](int i, int) {
        mine.each_score(
            i, [&](float& score, int) { score = 1 - __fdividef(2, fast_exp2(score * rate) + 1); });  // tanh
      });
      scale = kLog2E * scoring.softcap;
    }
    if (scoring.bias.data) {
      const int first = sequence.dropped + first_key, width = scoring.bias.width - first;
      each_row([&](int i, int row) {
        const T* const bias = static_cast<const T*>(scoring.bias.data) + first +
                              scoring.bias.strides(sequence.entry, head(row), token(row));
        mine.each_score(i, [&](float& score, int key) {
          const float added = key < width ? float(bias[key]) : -INFINITY;
          score = fmaf(score, scale,
                       added == -INFINITY   ? added
                       : added < kLeastBias ? kLeastBias
                                            : added * kLog2E);
        });
      });
      scale = 1;
    }
    if (first_key < unmasked_.begin || first_key + Rows::kTileKeys > unmasked_.end) {
      each_row([&](int i, int row) {
        const KeyRange seen = sequence.visible(scoring, token(row));
        mine.each_score(i, [&](float& score, int key) {
          if (unsigned(first_key - seen.begin + key) >= unsigned(seen.end - seen.begin)) score = -INFINITY;
        });
      });
    }
    if (may_lack_pages_) mask_unmapped(mine, first_key);
    return scale;
  }

  // `mine` hold the output from `warp_column` on. The whole warp makes the call.
  template <class Rows>
  __device__ __forceinline__ void write(Rows& mine, int warp_row, int warp_column,
                                        const Partials& partials) const {
    mine.finish();
    const int columns = p.value_size - warp_column;
    if (p.quantization.type != CacheType::plain) scale_values(mine, warp_column);
#pragma unroll
    for (int i = 0; i < Rows::kRows; ++i) {
      const int row = warp_row + mine.row(i);
      const int64_t offset = output_offset(row);
      const Softmax state = mine.softmax[i];
      if (partials.splits == 1) {
        T* to = static_cast<T*>(p.output) + offset + warp_column;
        const float factor = state.sum == 0 ? 0 : __fdividef(1, state.sum);
        mine.each_chunk(i, factor, [&](uint4 chunk, int column) {
          if (row < rows && column < columns) *reinterpret_cast<uint4*>(to + column) = chunk;
        });
        continue;
      }
      if (row >= rows) continue;
      const int index = partial_index(offset, partials);
      if (warp_column + mine.first_column() == 0) partials.softmax[index] = state;
      if (state.sum == 0) continue;
      float* to = partials.output + int64_t{index} * p.value_size + warp_column;
      mine.each_output(i, [&](float x, float y, int column) {
        if (column < columns) *reinterpret_cast<float2*>(to + column) = {x, y};
      });
    }
  }

  // The same for a chunk of one row.
  __device__ __forceinline__ void write_chunk(int row, int column, Softmax state,
                                              Vector<float, kChunk> output, const Partials& partials) const {
    if (column >= p.value_size) return;
    if (p.quantization.type != CacheType::plain) {
      for (int i = 0; i < kChunk; ++i) output.at[i] *= scale_of(p, true, kv_head, column + i);
    }
    const int64_t offset = output_offset(row);
    if (partials.splits == 1) {
      const float factor = state.sum == 0 ? 0 : __fdividef(1, state.sum);
      Vector<T> result;
      for (int i = 0; i < kChunk; ++i) result.at[i] = output.at[i] * factor;
      return store_vector(static_cast<T*>(p.output) + offset + column, result);
    }
    const int index = partial_index(offset, partials);
    if (column == 0) partials.softmax[index] = state;
    if (state.sum != 0) store_vector(partials.output + int64_t{index} * p.value_size + column, output);
  }

 private:
  // A quantized cache's values were multiplied without their scales.
  template <class Rows>
  __device__ __forceinline__ void scale_values(Rows& mine, int warp_column) const {
    const auto [scales, by_channel] = p.quantization.values;
    if (!by_channel) {
      const float scale = *scales;
      return mine.scale_columns([&](int) { return scale; });
    }
    const float* const own = scales + kv_head * p.head_size + warp_column;
    mine.scale_columns([&](int column) { return warp_column + column < p.value_size ? own[column] : 0; });
  }

  __device__ int64_t output_offset(int row) const {
    return p.output_strides(sequence.entry, head(row), sequence.first + token(row));
  }

  // The output is small, or there were no splits.
  __device__ int partial_index(unsigned output_offset, const Partials& partials) const {
    return output_offset / p.value_size * partials.splits + blockIdx.y;
  }

  static constexpr float kLeastBias =
      kNoScore / 10;  // so that a row of the least finite biases still has weights

  template <class Rows>
  __device__ __forceinline__ void mask_unmapped(Rows& mine, int first_key) const {
    constexpr int kWords = ceil_div(Rows::kTileKeys, kWarp);
    int pages[kWords];
    uint32_t unmapped[kWords], any = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      pages[i] = page_of(p, sequence, min(first_key + i * kWarp + int(threadIdx.x % kWarp), keys.end - 1));
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      any |= unmapped[i] = __ballot_sync(kAllLanes, unsigned(pages[i]) >= unsigned(p.pages.count));
    if (any == 0) return;
    for (const int page : pages) check_index(p, page, p.pages.count);
#pragma unroll
    for (int i = 0; i < Rows::kRows; ++i) {
      mine.each_score(i, [&](float& score, int key) {
        const int eighth = key - mine.first_column();  // which the compiler knows
        if (unmapped[eighth / kWarp] >> key % kWarp & 1) score = -INFINITY;
      });
    }
  }

  int first_row_;
  KeyRange unmasked_;  // every row sees these
  bool may_lack_pages_ = p.pages.table && !p.pages.mapped;
};

}  // namespace spillway::cuda
