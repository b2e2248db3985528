// Attention for few rows, as in Flash-Decoding: blocks divide the keys, and merge.cu joins their results. The
// kernel prepares the new tokens itself, with the help of a fifth warp.
//
// At a short context a launch lasts microseconds, so all that can be is done while the previous kernel runs.
// Where the lengths are settled, that includes fetching the first keys and values. New ones then go straight
// into those tiles.
#pragma once

#include "cuda/attention/decode_cases.cuh"
#include "cuda/attention/key_warps.cuh"
#include "cuda/attention/share.cuh"

namespace spillway::cuda {

template <int kDim>
struct DecodeTiles : KeyWarps<kDim> {
  using Warps = KeyWarps<kDim>;
  static constexpr int kBlockThreads = Warps::kThreads + kWarp, kBlocksPerMultiprocessor = 2,
                       kMinSplitTiles = 1;
  static constexpr int kSlots = 5;  // a ring, through which tiles of keys and values alternate
  static constexpr int kSharedBytes =
      (Warps::kRows + kSlots * Warps::kKeys) * SharedTile<__half, kDim>::kPitch * sizeof(__half);
  static_assert(sizeof(typename Warps::Results) <= kSharedBytes && kSharedBytes <= 99 << 10);
};

template <class T, class Tiles>
class Decode {
 public:
  __device__ Decode(const Attention& problem, const Share<T, Tiles>& share) : p(problem), share_(share) {}

  __device__ __forceinline__ void run(const Partials& partials) {
    const int begin = share_.keys.begin, end = share_.keys.end;
    if (begin < end) prepare();
    await_previous();
    if (helps()) return;

    typename Tiles::template Rows<T> rows;
    const int warp_key = Tiles::key_warp() * 16;
    share_.start(rows, 0, warp_key == 0);
#pragma unroll 1
    for (int first_key = begin; first_key < end; first_key += kKeys) {
      rows.score(queries_, next_tile(first_key, false).from(warp_key));
      rows.template weigh<true>(share_.adjust(rows, 0, first_key + warp_key));
      rows.decay();
      rows.accumulate(next_tile(first_key, true).from(warp_key, Tiles::warp_column()));
    }
    Tiles::template join<T>(rows, share_.rows, queries_.data,
                            [&](int row, int column, Softmax state, auto output) {
                              share_.write_chunk(row, column, state, output, partials);
                            });
  }

 private:
  using Tile = SharedTile<T, Tiles::kDim>;
  static constexpr int kKeys = Tiles::kKeys, kSlots = Tiles::kSlots;
  static constexpr int kFirstKeys = (kSlots - 1) / 2 * kKeys;  // that the ring starts with

  __device__ static bool helps() { return threadIdx.x >= Tiles::kThreads; }
  __device__ static T* memory() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<T*>(shared);
  }
  __device__ Tile tile_in(int slot) const { return queries_.from(Tiles::kRows + slot * kKeys); }

  // From `first_key` on, step 2i is the i-th tile of keys, and step 2i + 1 its values.
  __device__ void fetch(int slot, int first_key, int step) const {
    share_.fetch(tile_in(slot), first_key + step / 2 * kKeys, step % 2);
    commit_copies();
  }

  // Waits for a step, and refills the slot of the one before.
  __device__ Tile next_tile(int first_key, bool values) {
    const int before = slot_;
    slot_ = slot_ == kSlots - 1 ? 0 : slot_ + 1;
    await_copies<kSlots - 2>();
    Share<T, Tiles>::Copy::widen(p, tile_in(slot_));
    __syncthreads();
    fetch(before, first_key, values + kSlots - 1);
    return tile_in(slot_);
  }

  // Fills the ring and the tile of queries.
  __device__ void prepare() const {
    const KeyRange keys = share_.keys;
    const int appended = p.key.data ? max(keys.end - max(keys.begin, share_.sequence.past), 0) : 0;
    if (!p.key.data) await_previous();  // which has placed the new keys
    // Only a plain cache with settled lengths can be patched. Otherwise new keys are stored, then fetched.
    const bool patches = appended > 0 && p.lengths.settled && !p.grouped.bits,
               fetches_first = appended == 0 || patches;
#pragma unroll 1
    for (int pass = 0;; ++pass) {
      if (!helps() && pass == (fetches_first ? 0 : 1)) {
#pragma unroll 1
        for (int step = 0; step < kSlots - 1; ++step) fetch(step, keys.begin, step);
      }
      if (pass == 1) break;
      if (patches) await_copies<0>(), __syncthreads();
      prepare_heads(appended, patches);
    }
  }

  // Also appends the last `appended` of the share's keys and values to the cache. Blocks that share a key all
  // write the same bits.
  __device__ void prepare_heads(int appended, bool patches) const {
    constexpr int kLanes = kHeadLanes<Tiles::kDim>;
    const Sequence& sequence = share_.sequence;
    const int count = share_.rows + 2 * appended, first_new = share_.keys.end - appended;
#pragma unroll 1
    for (int done = threadIdx.x / kWarp * (kWarp / kLanes); done < count;
         done += Tiles::kBlockThreads / kLanes) {
      const int row = done + threadIdx.x % kWarp / kLanes, fresh = row - share_.rows;
      const bool is_query = fresh < 0, is_value = fresh % 2;
      const int key = first_new + fresh / 2, place = key - share_.keys.begin;
      const HeadIndex index = {is_query   ? Part::query
                               : is_value ? Part::value
                                          : Part::key,
                               is_query ? share_.token(row) : key - sequence.past,
                               is_query ? share_.head(row) : share_.kv_head, row < count};
      const int64_t offset = !is_query && index.exists ? new_offset(p, sequence, index) : kUnmapped;
      T* const in_tile = is_query ? queries_.at(row, 0)
                         : patches && index.exists && place < kFirstKeys
                             ? tile_in(place / kKeys * 2 + is_value).at(place % kKeys, 0)
                             : nullptr;
      read_head<T, Tiles::kDim>(p, sequence, index, [&](int column, const Vector<T>& chunk) {
        if (in_tile) store_vector(in_tile + column, chunk);
        if (offset != kUnmapped && column < p.head_size)
          store_in_cache(p, is_value, index.head, offset, column, chunk);
      });
    }
    __syncthreads();
  }

  const Attention& p;
  const Share<T, Tiles>& share_;
  const Tile queries_{memory()};
  int slot_ = kSlots - 1;
};

// Asks L2 for the norms' weights and the new token's rotation.
template <class T>
__device__ void prefetch_constants(const Attention& p, const Sequence& sequence) {
  const int column = threadIdx.x * 64;
  const int64_t position = p.rotary.by_token ? sequence.first : int64_t{sequence.dropped} + sequence.past;
  for (const void* table : {p.rotary.cos, p.rotary.sin}) {
    if (position < p.rotary.length && column < p.rotary.pairs)
      prefetch(static_cast<const T*>(table) + position * p.rotary.pairs + column);
  }
  for (const void* weight : {p.query.norm_weight, p.key.norm_weight}) {
    if (weight && column < p.head_size) prefetch(static_cast<const T*>(weight) + column);
  }
}

// With more registers, two blocks would keep the merge from starting early.
template <class T, class Tiles, DecodeCase kCase>
__global__ void __maxnreg__(Tiles::kDim <= 64 ? 128 : 168)
    decode_kernel(const __grid_constant__ Attention given, const __grid_constant__ Partials partials) {
  Attention settled = kCase == DecodeCase::any ? Attention{} : settled_by<kCase>(given);
  settled.head_size = settled.value_size = Tiles::kDim;
  const Attention& p = kCase == DecodeCase::any ? given : settled;
  // Unless the lengths are settled they may be stale, which only spoils hints.
  const Share<T, Tiles> early(p);
  prefetch_constants<T>(p, early.sequence);
  if (!p.lengths.settled || !p.key.data) early.prefetch_keys(2 * Tiles::kKeys);
  if (!p.lengths.settled) await_previous();
  const Share<T, Tiles> share = p.lengths.settled ? early : Share<T, Tiles>(p);
  share.report_misfits();
  if (share.rows <= 0) return await_previous();
  Decode<T, Tiles>(p, share).run(partials);
}

// The kernels for a case take only heads that fill their tiles.
template <class T, class Tiles>
auto choose_decode_kernel(const Attention& p) {
  using enum DecodeCase;
  if constexpr (Tiles::kDim <= 256) {
    const DecodeCase found = p.head_size == Tiles::kDim && p.value_size == Tiles::kDim ? decode_case(p) : any;
    if (found == mapped) return decode_kernel<T, Tiles, mapped>;
    if (found == grouped) return decode_kernel<T, Tiles, grouped>;
    if (found == paged) return decode_kernel<T, Tiles, paged>;
    if (found == contiguous) return decode_kernel<T, Tiles, contiguous>;
    if (found == int8) return decode_kernel<T, Tiles, int8>;
  }
  return decode_kernel<T, Tiles, any>;
}

}  // namespace spillway::cuda
