// Scores every entry that a query sees, on Tensor Cores.
//
// A warp keeps its entries in registers as the rows of the product, and runs through a tile of queries. Both
// come straight from global memory: the order of the channels is free, so a lane takes eight neighbours.
#pragma once

#include "cuda/attention/sparse/indexer_work.cuh"
#include "cuda/attention/sparse/team.cuh"

namespace spillway::cuda {

inline constexpr int kScoreWarps = 4;

SPILLWAY_SHARED constexpr int entries_per_warp(int dim) { return kScoreGroup * kMaxIndexHeadSize / dim; }

// NaN comes last.
__device__ __forceinline__ uint32_t ordered(float score) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // the sum turns -0 into 0
  return isnan(score) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
}

// An entry that no query sees may have no page. It then reads some other, and its score is dropped.
__device__ __forceinline__ int64_t entry_offset(const Indexer& p, int request, unsigned entry) {
  return p.paged.data ? p.paged.offset(request, entry)
                      : (int64_t{request} * p.capacity + entry) * p.head_size;
}

// Entries of float32 become the sum of two in bfloat16, as queries do.
template <class T, int kDim>
class EntryTile {
  static constexpr bool kSplit = std::is_same_v<T, float>;
  using Half = std::conditional_t<kSplit, __nv_bfloat16, T>;

 public:
  static constexpr int kStack = entries_per_warp(kDim) / 16, kSteps = kDim / 32;

  __device__ __forceinline__ void load(const Indexer& p, int request, int first) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 2 * kStack; ++i) {
      const int entry = min(first + i * 8 + lane / 4, p.capacity - 1);
      const T* const from = static_cast<const T*>(p.entries) + entry_offset(p, request, entry);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int column = step * 32 + lane % 4 * kChunk;
        if constexpr (kSplit) {
          // Past the head the queries are zero, so any channels of the entry will do.
          Floats x = load_floats(from + min(column, p.head_size - kChunk));
          terms_[0][i][step] = pack_floats<Half>(x);
          for (float& each : x.at) each -= float(Half(each));
          terms_[1][i][step] = pack_floats<Half>(x);
        } else {
          terms_[0][i][step] = *reinterpret_cast<const uint4*>(from + min(column, p.head_size - kChunk));
        }
      }
    }
  }

  // Lane 4g + t adds the share of the quad's head t in the scores of entries g, g + 8, ...
  __device__ __forceinline__ void add(float (&scores)[2 * kStack], const uint4 (&quad)[kSteps],
                                      float weight) const {
    float products[kStack][4] = {};
#pragma unroll
    for (int term = kSplit; term >= 0; --term) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < kStack; ++i) {
          const uint4 upper = terms_[term][2 * i][step], lower = terms_[term][2 * i + 1][step];
          mma<Half>(products[i], {upper.x, lower.x, upper.y, lower.y}, quad[step].x, quad[step].y);
          mma<Half>(products[i], {upper.z, lower.z, upper.w, lower.w}, quad[step].z, quad[step].w);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kStack; ++i)
      scores[i] += weight * fmaxf(products[i / 2][i % 2 * 2] + products[i / 2][i % 2 * 2 + 1], 0);
  }

  // Sums over the heads. Lane 4g + t gets the score of entry 8t + g, if the tile has that many.
  static __device__ __forceinline__ float total(const float (&scores)[2 * kStack]) {
    const auto exchange = [](float even, float odd, int bit) {
      const bool mine = threadIdx.x & bit;
      return (mine ? odd : even) + __shfl_xor_sync(kAllLanes, mine ? even : odd, bit);
    };
    const float first = exchange(scores[0], scores[1], 1);
    if constexpr (kStack == 1) return exchange(first, 0, 2);
    return exchange(first, exchange(scores[2 * kStack - 2], scores[2 * kStack - 1], 1), 2);
  }

 private:
  uint4 terms_[1 + kSplit][2 * kStack][kSteps];
};

// A row of blocks has `tile` tokens, at most a warp's lanes.
template <class T, int kDim>
__global__ void __launch_bounds__(kScoreWarps* kWarp, sizeof(T) == 2 && kDim == 128 ? 4 : 2)
    score_kernel(const __grid_constant__ Indexer p, const __grid_constant__ IndexerWork work, int tile) {
  using Tile = EntryTile<T, kDim>;
  const int lane = threadIdx.x % kWarp, first_token = blockIdx.y * tile, quads = ceil_div(p.heads, kQuad);
  const int first = (blockIdx.x * kScoreWarps + threadIdx.x / kWarp) * entries_per_warp(kDim);
  await_previous();
  const View mine =
      lane < min(tile, work.count - first_token) ? work.views[work.first + first_token + lane] : View{};
  const unsigned wanted = __ballot_sync(kAllLanes, mine.entries > first);
  if (wanted == 0) return;
  const int begin = __ffs(wanted) - 1, end = kWarp - __clz(wanted);

  // Queries are read a quad ahead. The workspace has one to spare.
  uint4 next[Tile::kSteps];
  float next_weight;
  const uint4* queries = work.queries + int64_t{first_token + begin} * quads * kDim + lane;
  const float* weights = work.weights + (first_token + begin) * quads * kQuad + lane % kQuad;
  const auto fetch = [&] {
#pragma unroll
    for (int step = 0; step < Tile::kSteps; ++step) next[step] = queries[step * kWarp];
    next_weight = *weights;
    queries += kDim, weights += kQuad;
  };
  fetch();

  Tile entries;
  int loaded = -1;
#pragma unroll 1
  for (int token = begin; token < end; ++token) {
    const int request = __shfl_sync(kAllLanes, mine.request, token);
    const int seen = __shfl_sync(kAllLanes, mine.entries, token) - first;
    if (seen > 0 && request != loaded) entries.load(p, loaded = request, first);
    float scores[2 * Tile::kStack] = {};
#pragma unroll 1
    for (int i = 0; i < quads; ++i) {
      uint4 quad[Tile::kSteps];
#pragma unroll
      for (int step = 0; step < Tile::kSteps; ++step) quad[step] = next[step];
      const float weight = next_weight;
      fetch();
      entries.add(scores, quad, weight);
    }

    const int entry = lane % 4 * 8 + lane / 4;
    const bool exists = entry < min(seen, entries_per_warp(kDim));
    const float total = Tile::total(scores);
    const uint32_t score = exists ? ordered(total) : 0;
    const uint32_t lower = __reduce_max_sync(kAllLanes, entry < kScoreGroup ? score : 0);
    const uint32_t upper = __reduce_max_sync(kAllLanes, entry < kScoreGroup ? 0 : score);
    if (!exists) continue;
    const int at = (first_token + token) * work.pitch + first + entry;
    work.scores[at] = score;
    if (entry % kScoreGroup == 0) work.maxima[at / kScoreGroup] = entry == 0 ? lower : upper;
  }
}

}  // namespace spillway::cuda
