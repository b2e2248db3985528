// A block finds one query's best entries, exactly and in order, and writes its selection.
//
// This is a radix select over histograms, after a filter. The best k entries lie in the k groups with the
// best maxima, and few other entries reach the least of those. So a long row takes three steps:
//
//     1. among the groups' maxima, select a little more than the best k
//     2. among the scores of those groups, select a little more than the best k
//     3. sort those by a bucket sort, and keep k
#pragma once

#include "cuda/attention/sparse/indexer_work.cuh"
#include "cuda/attention/sparse/scan.cuh"

namespace spillway::cuda {

class BestEntries {
  // A score and then its inverted index: the better of two has the higher key, and no two are equal.
  using Key = unsigned long long;
  static constexpr int kBinBits = 10;
  static_assert(1 << kBinBits == kScanThreads);

 public:
  // Of the two lists, which have room for more than are kept, so that an inexact bound will do.
  SPILLWAY_SHARED static int capacity(int kept) { return kept + std::max(kept / 4, 512); }
  static int shared_bytes(int kept) { return 2 * capacity(kept) * sizeof(Key); }

  __device__ BestEntries(void* shared, int kept)
      : capacity_(capacity(kept)), list_(static_cast<Key*>(shared)), spare_(list_ + capacity_) {}

  // The `wanted` best of `count` scores, in shared memory.
  __device__ const int* find(const uint32_t* scores, const uint32_t* maxima, int count, int wanted) {
    const int groups = ceil_div(count, kScoreGroup), most_groups = wanted + wanted / 8;
    Source source{scores, nullptr, ceil_div(count, 4), count};
    Found found{};
    if (groups > most_groups) {
      found = gather({maxima, nullptr, ceil_div(groups, 4), groups}, 0, wanted, most_groups, spare_);
      source = {scores, spare_, found.count * (kScoreGroup / 4), count};
    }
    return sort(gather(source, found.low, wanted, capacity_, list_), wanted);
  }

 private:
  // Scores under `limit` by fours: from the start, or those of the `groups`.
  struct Source {
    const uint32_t* scores;
    const Key* groups;
    int vectors, limit;

    template <class Body>
    __device__ __forceinline__ void each_key(Body body) const {
      constexpr int kBatch = 3, kVectors = kScoreGroup / 4;
      for (int done = threadIdx.x; done < vectors; done += kBatch * kScanThreads) {
        int firsts[kBatch];
        uint4 fours[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int vector = done + i * kScanThreads;
          if (vector >= vectors) break;
          firsts[i] =
              4 * (groups ? index_of(groups[vector / kVectors]) * kVectors + vector % kVectors : vector);
          fours[i] = *reinterpret_cast<const uint4*>(scores + firsts[i]);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (done + i * kScanThreads >= vectors) break;
          const uint32_t four[] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            if (firsts[i] + j < limit) body(Key{four[j]} << 32 | ~uint32_t(firsts[i] + j));
          }
        }
      }
    }
  };

  // How many keys, and a range that holds them.
  struct Found {
    int count;
    Key low, high;

    __device__ int shift() const { return max(64 - __clzll(high - low) - kBinBits, 0); }
  };

  static __device__ int index_of(Key key) { return ~uint32_t(key); }

  // A histogram of keys, with the best bin first and one bin for each thread.
  static __device__ int* bins() {
    __shared__ int counts[kScanThreads];
    return counts;
  }

  // Lists from `wanted` to `most` keys, among them the best `wanted`. At least so many reach `bound`.
  static __device__ __noinline__ Found gather(const Source source, Key bound, int wanted, int most,
                                              Key* list) {
    for (;;) {
      const Found found = collect(source, bound, most, list);
      if (found.count <= most) return found;
      bound = narrow_down(source, found, wanted, most);
    }
  }

  // Counts the keys that reach `bound`, and lists up to `most` of them.
  static __device__ __forceinline__ Found collect(const Source& source, Key bound, int most, Key* list) {
    __shared__ int count;
    __shared__ uint32_t least, largest;
    __syncthreads();
    if (threadIdx.x == 0) count = 0, least = ~0u, largest = 0;
    __syncthreads();
    uint32_t low = ~0u, high = 0;
    source.each_key([&](Key key) {
      if (key < bound) return;
      low = min(low, uint32_t(key >> 32)), high = max(high, uint32_t(key >> 32));
      if (const int at = atomicAdd(&count, 1); at < most) list[at] = key;
    });
    low = __reduce_min_sync(kAllLanes, low), high = __reduce_max_sync(kAllLanes, high);
    if (threadIdx.x % kWarp == 0) atomicMin(&least, low), atomicMax(&largest, high);
    __syncthreads();
    return {count, Key{least} << 32, Key{largest} << 32 | ~0u};
  }

  // A bound that from `wanted` to `most` keys reach. Each pass keeps the bin of the `wanted`-th.
  static __device__ __forceinline__ Key narrow_down(const Source& source, Found range, int wanted, int most) {
    __shared__ int3 chosen;  // the bin, the keys above it, and those in it
    for (int above = 0;;) {
      const int shift = range.shift();
      bins()[threadIdx.x] = 0;
      __syncthreads();
      source.each_key([&](Key key) {
        if (range.high - key <= range.high - range.low) atomicAdd(bins() + ((range.high - key) >> shift), 1);
      });
      __syncthreads();
      const int mine = bins()[threadIdx.x], before = above + scan_block(mine).before;
      if (before < wanted && before + mine >= wanted) chosen = {int(threadIdx.x), before, mine};
      __syncthreads();
      range.high -= Key(chosen.x) << shift;
      range.low = range.high - min(range.high - range.low, (Key{1} << shift) - 1);
      above = chosen.y;
      if (above + chosen.z <= most) return range.low;
    }
  }

  // Spreads the list over the bins, and ranks each key among the few of its own.
  __device__ const int* sort(const Found found, int wanted) {
    const int shift = found.shift();
    const auto bin_of = [&](Key key) { return bins() + ((found.high - key) >> shift); };
    bins()[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < found.count; i += kScanThreads) atomicAdd(bin_of(list_[i]), 1);
    __syncthreads();
    bins()[threadIdx.x] = scan_block(bins()[threadIdx.x]).before;
    __syncthreads();
    for (int i = threadIdx.x; i < found.count; i += kScanThreads)
      spare_[atomicAdd(bin_of(list_[i]), 1)] = list_[i];
    __syncthreads();
    int* const best = reinterpret_cast<int*>(list_);
    for (int i = threadIdx.x; i < found.count; i += kScanThreads) {
      const Key key = spare_[i];
      const int* const bin = bin_of(key);  // which now holds where it ends
      const int begin = bin == bins() ? 0 : bin[-1], end = *bin;
      int rank = begin;
      for (int other = begin; other < end; ++other) rank += spare_[other] > key;
      if (rank < wanted) best[rank] = index_of(key);
    }
    __syncthreads();
    return best;
  }

  int capacity_;
  Key *list_, *spare_;
};

static __global__ void __launch_bounds__(kScanThreads)
    best_entries_kernel(const __grid_constant__ Indexer p, const __grid_constant__ IndexerWork work) {
  extern __shared__ uint4 shared[];
  const int token = work.first + blockIdx.x, row = blockIdx.x * work.pitch;
  await_previous();
  const View view = work.views[token];
  const int wanted = min(p.kept, view.entries);
  const int* const best =
      wanted == 0 ? nullptr
                  : BestEntries(shared, p.kept)
                        .find(work.scores + row, work.maxima + row / kScoreGroup, view.entries, wanted);

  // QSA lists the tokens of each entry, and then those of the incomplete one.
  const unsigned each = p.gated ? 1 : p.ratio;
  const int whole = wanted * each, count = whole + view.tokens % each;
  for (int i = threadIdx.x; i < p.width; i += kScanThreads) {
    int index = i >= count ? -1 : int((i < whole ? best[i / each] : view.entries) * each + i % each);
    if (p.mask && index >= 0) index = work.places[int64_t{view.request} * p.mask_width + index];
    p.indices[int64_t{token} * p.width + i] = index;
  }
  if (threadIdx.x > 0) return;
  if (p.counts) p.counts[token] = count;
  if (p.token_status) p.token_status[token] = int32_t(SelectionStatus::ok);
}

}  // namespace spillway::cuda
