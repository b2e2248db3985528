// The attention kernel in which each warp multiplies for itself: decode, and prefill without warpgroups.
#pragma once

#include "cuda/attention/share.cuh"

namespace spillway::cuda {

// In decode the warps share 16 rows and divide the output's columns, and the kernel prepares the new tokens
// itself, with the help of one more warp. In prefill they divide the rows, and place_kernel has run. Heads
// are padded with zeros to kDim.
template <int kHeadDim, bool kIsDecode>
struct WarpTiles {
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp, kBlocksPerMultiprocessor = 2;
  static constexpr int kDim = kHeadDim;
  static constexpr bool kDecode = kIsDecode;
  static constexpr int kBlockThreads = kThreads + (kDecode ? kWarp : 0);
  static constexpr int kStack = kDecode || kDim > 128 ? 1 : 2;
  static constexpr int kRows = kDecode ? 16 : kWarps * kStack * 16;
  static constexpr int kColumns = kDecode ? kDim / kWarps : kDim;
  static constexpr int kKeys = std::min(64, 8192 / kDim);
  static constexpr int kMinSplitTiles = kDecode ? 1 : 4;
  static constexpr int kSlots = kDecode ? 5 : 2;  // a ring, through which tiles of keys and values alternate
  static constexpr int kSharedBytes =
      (kRows + kSlots * kKeys) * SharedTile<__half, kDim>::kPitch * sizeof(__half);
  static_assert(kSharedBytes <= 99 << 10);
};

// Decode is short enough for the cache's latency to matter, so its first tiles are fetched while the previous
// kernel runs. Unless they are settled, the lengths may be stale here, which only spoils these hints.
template <class T, class Tiles>
__device__ void prefetch_cache(const Attention& p, const Share<T, Tiles>& share) {
  const int keys = share.rows > 0 ? min(share.keys.end - share.keys.begin, 2 * Tiles::kKeys) : 0;
  if (threadIdx.x < keys) {
    const Sequence& sequence = share.sequence;
    const int place = share.keys.begin + threadIdx.x, index = page_index(p.pages, place);
    const int64_t offset =
        !p.pages.table
            ? cache_offset(p, sequence, share.kv_head, place)
            : offset_in_pages(p,
                              p.lengths.settled ? page_of(p, sequence, place)
                                                : __ldcg(p.pages.table +
                                                         int64_t{sequence.entry} * p.pages.per_entry + index),
                              share.kv_head, place - index * p.pages.size);
    for (int column = 0; offset >= 0 && column < p.head_size; column += 1024 / p.quantization.bits) {
      prefetch(cache_address(p, false, offset + column));
      if (p.value_size == p.head_size) prefetch(cache_address(p, true, offset + column));
    }
  }
  const int64_t position =
      p.rotary.by_token ? share.sequence.first : int64_t{share.sequence.dropped} + share.sequence.past;
  if (position < p.rotary.length && threadIdx.x * 64 < p.rotary.pairs) {
    for (const void* table : {p.rotary.cos, p.rotary.sin})
      prefetch(static_cast<const T*>(table) + position * p.rotary.pairs + threadIdx.x * 64);
  }
  for (const void* weight : {p.query.norm_weight, p.key.norm_weight}) {
    if (weight && threadIdx.x * 64 < p.head_size) prefetch(static_cast<const T*>(weight) + threadIdx.x * 64);
  }
}

// Puts the block's queries in `tile`, and appends the last `appended` of its keys and values to the cache.
// Blocks that share a key all write the same bits.
template <class T, class Tiles>
__device__ void prepare_heads(const Attention& p, const Share<T, Tiles>& share, int appended,
                              SharedTile<T, Tiles::kDim> tile) {
  constexpr int kLanes = kHeadLanes<Tiles::kDim>;
  const Sequence& sequence = share.sequence;
  const int count = share.rows + 2 * appended, first = share.keys.end - appended - sequence.past;
#pragma unroll 1
  for (int done = threadIdx.x / kWarp * (kWarp / kLanes); done < count;
       done += Tiles::kBlockThreads / kLanes) {
    const int row = done + threadIdx.x % kWarp / kLanes, fresh = row - share.rows;
    const HeadIndex index = fresh < 0 ? HeadIndex{Part::query, share.token(row), share.head(row), true}
                                      : HeadIndex{fresh % 2 ? Part::value : Part::key, first + fresh / 2,
                                                  share.kv_head, row < count};
    const int64_t offset = fresh >= 0 && index.exists ? new_offset(p, sequence, index) : kUnmapped;
    read_head<T, Tiles::kDim>(p, sequence, index, [&](int column, const Vector<T>& chunk) {
      if (fresh < 0) return store_vector(tile.at(row, column), chunk);
      if (offset != kUnmapped && column < p.head_size)
        store_in_cache(p, index.part == Part::value, index.head, offset, column, chunk);
    });
  }
  __syncthreads();
}

template <class T, class Tiles>
__device__ __forceinline__ void attend_by_warps(const Attention& p, const Partials& partials) {
  constexpr int kKeys = Tiles::kKeys, kSlots = Tiles::kSlots;
  extern __shared__ uint4 shared[];
  const SharedTile<T, Tiles::kDim> queries{reinterpret_cast<T*>(shared)}, ring = queries.from(Tiles::kRows);
  const int warp = threadIdx.x / kWarp;
  const int warp_row = Tiles::kDecode ? 0 : warp * Tiles::kStack * 16;
  const int warp_column = Tiles::kDecode ? warp * Tiles::kColumns : 0;

  if constexpr (!Tiles::kDecode) await_previous();
  const Share<T, Tiles> early(p);
  if constexpr (Tiles::kDecode) {
    prefetch_cache(p, early);
    await_previous();
  }
  const Share<T, Tiles> share = !Tiles::kDecode || p.lengths.settled ? early : Share<T, Tiles>(p);
  share.report_misfits();
  if (share.rows <= 0) return;
  const int begin = share.keys.begin, end = share.keys.end;

  // Step 2i of the ring is the i-th tile of keys, and step 2i + 1 its values.
  const auto fetch = [&](int slot, int first_key, int step) {
    share.fetch(ring.from(slot * kKeys), first_key + step / 2 * kKeys, step % 2);
    commit_copies();
  };
  // Waits for a step, and refills the slot of the one before.
  int slot = kSlots - 1;
  const auto next_tile = [&](int first_key, bool values) {
    const int before = slot;
    slot = slot == kSlots - 1 ? 0 : slot + 1;
    await_copies<kSlots - 2>();
    Share<T, Tiles>::Copy::widen(p, ring.from(slot * kKeys));
    __syncthreads();
    fetch(before, first_key, values + kSlots - 1);
    return ring.from(slot * kKeys);
  };

  const bool helps = warp == Tiles::kWarps;
  const auto fill_ring = [&] {
#pragma unroll 1
    for (int step = 0; step < kSlots - 1; ++step) fetch(step, begin, step);
  };
  if constexpr (Tiles::kDecode) {
    const int appended = p.key.data ? max(end - max(begin, share.sequence.past), 0) : 0;
    // New keys must be in the cache before they are fetched.
#pragma unroll 1
    for (int pass = 0; begin < end; ++pass) {
      if (!helps && pass == (appended > 0)) fill_ring();
      if (pass == 1) break;
      prepare_heads(p, share, appended, queries);
    }
    if (helps) return;
  } else if (begin < end) {
    share.fetch_queries(queries);
    fill_ring();
  }

  AttentionRows<T, Tiles::kDim, Tiles::kStack, kKeys, Tiles::kColumns> rows;
  share.start(rows, warp_row);
#pragma unroll 1
  for (int first_key = begin; first_key < end; first_key += kKeys) {
    rows.score(queries.from(warp_row), next_tile(first_key, false));
    rows.template weigh<Tiles::kDecode>(share.adjust(rows, warp_row, first_key));
    rows.decay();
    rows.accumulate(next_tile(first_key, true).from(0, warp_column));
  }
  share.write(rows, warp_row, warp_column, partials);
}

// With more registers, two blocks of decode would keep the merge from starting early.
template <class T, class Tiles>
__global__ void __maxnreg__(Tiles::kDecode&& Tiles::kDim <= 128 ? 128
                            : Tiles::kDecode                    ? 168
                                                                : 255)
    attend_kernel(const __grid_constant__ Attention p, const __grid_constant__ Partials partials) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (Tiles::kDecode)
#endif
    attend_by_warps<T, Tiles>(p, partials);
}

}  // namespace spillway::cuda
