// The sparse attention kernel. Tokens share no keys, so the rows of a block are query heads of one token.
#pragma once

#include "cuda/attention/key_warps.cuh"
#include "cuda/attention/sparse/team.cuh"
#include "cuda/attention/sparse/validation.cuh"

namespace spillway::cuda {

template <int kDim>
struct GatherTiles : KeyWarps<kDim> {
  using KeyWarps<kDim>::kKeys;
  static constexpr int kBlocksPerMultiprocessor = kDim > 256 ? 2 : 3;
  static constexpr int kSpan = 512;  // keys that are looked up at once
  // Two tiles of keys and values, through which the warps' results pass at the end; then the offsets.
  static constexpr int kTileBytes = 4 * kKeys * SharedTile<__half, kDim>::kPitch * sizeof(__half);
  static constexpr int kSharedBytes = kTileBytes + kSpan * sizeof(int64_t);
};

// The keys that a token may see: in the cache those of its window and then any selected ones, and the
// selected auxiliary ones.
class Candidates {
 public:
  __device__ Candidates(const SparseAttention& problem, const Token& token) : s(problem), token_(token) {
    selected_ = s.counts ? s.counts[token.index] : 0;
    auxiliary_ = s.auxiliary.lengths ? s.auxiliary.lengths[token.sequence.entry] : s.auxiliary.capacity;
    const bool bad_count = selected_ < 0 || selected_ > s.width;
    const bool bad_length = auxiliary_ < 0 || auxiliary_ > s.auxiliary.capacity;
    if (!s.validates && token.live() && (bad_count || bad_length))
      report(s.dense.fault, Fault::sequence_length, bad_count ? selected_ : auxiliary_);
    if (bad_count || bad_length || !token.live()) selected_ = 0;
    window_ = token.live() ? token.sequence.visible(s.dense.scoring, token.own) : KeyRange{};
    if (!s.local) window_.begin = window_.end;
  }

  __device__ int count(bool auxiliary) const {
    return (auxiliary ? 0 : window_.end - window_.begin) + (auxiliary == s.selects_auxiliary ? selected_ : 0);
  }

  // In elements, or kUnmapped for one that does not count.
  __device__ int64_t offset(bool auxiliary, int kv_head, int number) const {
    if (number >= count(auxiliary)) return kUnmapped;
    const int local = auxiliary ? 0 : window_.end - window_.begin;
    if (number < local) return token_.offset_of(s.dense, kv_head, window_.begin + number);
    const unsigned index =
        s.indices ? s.indices[int64_t{token_.index} * s.width + number - local] : number - local;
    if (!auxiliary) return index < window_.begin ? token_.offset_of(s.dense, kv_head, index) : kUnmapped;
    if (index >= auxiliary_) return kUnmapped;
    const int entry = token_.sequence.entry;
    return s.auxiliary.paged.data ? s.auxiliary.paged.offset(entry, index)
                                  : s.auxiliary.strides(entry, kv_head, index);
  }

 private:
  const SparseAttention& s;
  const Token& token_;
  int selected_, auxiliary_;
  KeyRange window_;  // empty without a local window. Selected keys count up to its beginning.
};

template <class T, class Tiles>
class Gather {
  static constexpr int kDim = Tiles::kDim, kKeys = Tiles::kKeys, kColumns = Tiles::kColumns;
  // Weights are multiplied by this, so that float16 keeps those down to 2^-38 of the largest.
  static constexpr float kGain = std::is_same_v<T, __half> ? 0x1p14f : 1;
  using Copy = TileCopy<T, kDim, kKeys, Tiles::kThreads>;

 public:
  __device__ Gather(const SparseAttention& problem, const SparseWork& work, void* shared)
      : s(problem), work_(work), shared_(static_cast<uint8_t*>(shared)) {
    const int group = p.heads / p.kv_heads, tiles = ceil_div(group, Tiles::kRows);
    const int first_row = blockIdx.y % tiles * Tiles::kRows;
    kv_head_ = blockIdx.y / tiles, first_head_ = kv_head_ * group + first_row;
    heads_ = min(group - first_row, Tiles::kRows);
  }

  __device__ __forceinline__ void run() {
    const Token token(s, blockIdx.x);
    const Candidates candidates(s, token);
    start_softmax();
    // A split has a range of the cache's tiles followed by the auxiliary ones.
    const int cached = round_up(candidates.count(false), kKeys);
    const int share = round_up(ceil_div(unsigned(cached) + candidates.count(true), gridDim.z), kKeys);
#pragma unroll 1
    for (int auxiliary = 0; auxiliary < 2; ++auxiliary) {
      const int from = blockIdx.z * share - auxiliary * cached;
      const int begin = max(from, 0), end = min(from + share, candidates.count(auxiliary));
      if (begin >= end) continue;
      load_queries(work_.queries[auxiliary]);
#pragma unroll 1
      for (int first = begin; first < end; first += Tiles::kSpan) {
        const int count = min(end - first, Tiles::kSpan);
        __syncthreads();
#pragma unroll 1
        for (int i = threadIdx.x; i < round_up(count, kKeys); i += Tiles::kThreads)
          offsets()[i] = candidates.offset(auxiliary, kv_head_, first + i);
        __syncthreads();
        attend_span(auxiliary, count);
      }
      if (!auxiliary && s.cache_type == DType::i8) scale_values();
    }
    write();
  }

 private:
  static __device__ int key_warp() { return threadIdx.x / kWarp / Tiles::kColumnWarps; }
  static __device__ int warp_column() { return threadIdx.x / kWarp % Tiles::kColumnWarps * kColumns; }

  __device__ int64_t* offsets() const { return reinterpret_cast<int64_t*>(shared_ + Tiles::kTileBytes); }
  __device__ int64_t head_of(int row) const { return int64_t{blockIdx.x} * p.heads + first_head_ + row; }

  __device__ __forceinline__ void start_softmax() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows_.start(i, {kNoScore, 0});
      if (!p.scoring.has_sink || blockIdx.z > 0 || key_warp() > 0 || rows_.row(i) >= heads_) continue;
      const float sink =
          p.scoring.sink ? load_float(p.scoring.sink, s.table_type, first_head_ + rows_.row(i)) : 0;
      rows_.start(i, {fmaxf(sink * kLog2E, kNoScore), 1});
    }
  }

  __device__ __forceinline__ void load_queries(const ScaledQueries& queries) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t head = head_of(min(rows_.row(i), heads_ - 1));
      const T* const from = static_cast<const T*>(queries.data) + head * p.head_size + rows_.first_column();
      factors_[i] = queries.factors[head];
#pragma unroll
      for (int column = 0; column < kDim; column += kChunk) {
        queries_[column / 16][0][column / kChunk % 2 * 2 + i] =
            column < p.head_size ? *reinterpret_cast<const uint32_t*>(from + column) : 0;
      }
    }
  }

  // Starts copying a tile's keys, and after them its values if there are any.
  template <int kBytes>
  __device__ __forceinline__ void fetch(const void* keys, const void* values, SharedTile<T, kDim> tile,
                                        int first) const {
    const int row = Copy::row(), column = Copy::column();
#pragma unroll
    for (int i = 0; i < kKeys; i += Copy::kStep) {
      const int64_t offset = offsets()[first + row + i], byte = (offset + column) * (kBytes / kChunk);
      const bool exists = offset >= 0 && column < p.head_size;
      Copy::template copy_chunk<kBytes>(tile.at(row + i, column), static_cast<const uint8_t*>(keys) + byte,
                                        exists);
      if (values) {
        Copy::template copy_chunk<kBytes>(tile.at(kKeys + row + i, column),
                                          static_cast<const uint8_t*>(values) + byte, exists);
      }
    }
  }

  __device__ __forceinline__ void attend_span(bool auxiliary, int count) {
    const bool quantized = !auxiliary && s.cache_type == DType::i8;
    const void* const keys = auxiliary ? s.auxiliary.keys : p.present.keys;
    const void* values = auxiliary ? s.auxiliary.values : p.present.values;
    if (values == keys) values = nullptr;
    const auto tile_at = [&](int first) {
      return SharedTile<T, kDim>{reinterpret_cast<T*>(shared_)}.from(2 * (first & kKeys));
    };
    // Each round starts the copy of the next tile.
#pragma unroll 1
    for (int first = -kKeys; first < count; first += kKeys) {
      const SharedTile<T, kDim> tile = tile_at(first);
      if (first >= 0) {
        await_copies<0>();
#pragma unroll 1
        for (int i = 0; quantized && i < 2; ++i) Copy::widen(p, tile.from(i * kKeys));
        __syncthreads();
      }
      if (const int next = first + kKeys; next < count) {
        quantized ? fetch<8>(keys, values, tile_at(next), next)
                  : fetch<16>(keys, values, tile_at(next), next);
        commit_copies();
      }
      if (first < 0) continue;
      const SharedTile<T, kDim> mine = tile.from(key_warp() * 16);
      weigh(mine, offsets() + first + key_warp() * 16);
      rows_.accumulate(mine.from(values ? kKeys : 0, warp_column()));
    }
  }

  __device__ __forceinline__ void weigh(SharedTile<T, kDim> keys, const int64_t* offsets) {
    rows_.clear_scores();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t b[4];
      keys.load_b_transposed(b, 0, step * 16);
      multiply<T>(rows_.scores, 0, queries_[step], b);
    }
    const float cap = p.scoring.softcap;
#pragma unroll
    for (int i = 0; i < 2; ++i) rows_.each_score(i, [&](float& score, int) { score *= factors_[i]; });
    if (cap > 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        rows_.each_score(i, [&](float& score, int) { score = cap * tanhf(score / cap); });
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows_.each_score(i,
                       [&](float& score, int key) { score = offsets[key] < 0 ? -INFINITY : score * kLog2E; });
    rows_.weigh(1);
    if (__any_sync(kAllLanes, rows_.decays[0] != 1 || rows_.decays[1] != 1)) rows_.decay();
#pragma unroll
    for (int i = 0; i < 2; ++i) rows_.each_score(i, [](float& weight, int) { weight *= kGain; });
  }

  __device__ __forceinline__ void scale_values() {
    const auto scale = [&](int column) {
      return scale_of(p, true, kv_head_, min(warp_column() + column, p.head_size - 1));
    };
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows_.each_output(i,
                        [&](float& x, float& y, int column) { x *= scale(column), y *= scale(column + 1); });
  }

  __device__ __forceinline__ void write() {
    static_assert(sizeof(typename Tiles::Results) <= Tiles::kTileBytes);
    const Partials& partials = work_.partials;
    Tiles::template join<T>(rows_, heads_, shared_, [&](int row, int column, Softmax state, auto sums) {
      if (column >= p.head_size) return;
      const bool whole = partials.splits == 1;
      const float factor = !whole ? 1 / kGain : state.sum == 0 ? 0 : 1 / (kGain * state.sum);
      Floats total;
      for (int i = 0; i < kChunk; ++i) total.at[i] = sums.at[i] * factor;
      const int64_t index = head_of(row) * partials.splits + blockIdx.z;
      store_floats(whole ? p.output : partials.output, whole ? s.table_type : DType::f32,
                   index * p.head_size + column, total);
      if (!whole && column == 0) partials.softmax[index] = state;
    });
  }

  const SparseAttention& s;
  const Attention& p = s.dense;
  const SparseWork& work_;
  uint8_t* shared_;
  int kv_head_, first_head_, heads_;
  uint32_t queries_[kDim / 16][1][4];
  float factors_[2];
  AttentionRows<T, kDim, 1, 16, kColumns> rows_;
};

// The grid is tokens x tiles of heads x splits.
template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kBlocksPerMultiprocessor)
    gather_kernel(const __grid_constant__ SparseAttention s, const __grid_constant__ SparseWork work) {
  extern __shared__ uint4 shared[];
  await_previous();
  Gather<T, Tiles>(s, work, shared).run();
  if (s.status && blockIdx.x + blockIdx.y == 0 && blockIdx.z == gridDim.z - 1 && threadIdx.x < kWarp)
    write_status(work.findings, gridDim.x, s.status);
}

}  // namespace spillway::cuda
