// A block keeps the best of one span of a row. Passes over what they kept follow until a row is one span.
#include <algorithm>
#include <utility>

#include "cuda/onnx/top_k.h"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

constexpr int kMaxThreads = 1024, kItems = 8, kSpan = kMaxThreads * kItems;
constexpr int kSpareLeaders = 32;  // ranking their elements too is quicker than searching on for the bound

// The better of two elements has the higher key. 0 stands for none.
using Key = unsigned long long;

__device__ Key key_of(float value, bool largest, int index) {
  const uint32_t bits = __float_as_uint(value + 0.f);  // the sum turns -0 into 0
  const uint32_t order = isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
  return Key{largest ? order : ~order} << 32 | ~uint32_t(index);
}

__device__ int count_above(const Key* keys, int count, Key key) {
  int above = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) above += keys[i] > key;
  return above;
}

// A key above 0 that `count` threads' `best` reach, or all that are above 0, and at most kSpareLeaders more.
__device__ Key find_bound(Key best, int count) {
  Key bound = 0;
  for (Key bit = Key{1} << 63; bit != 0; bit >>= 1) {
    const int leaders = __syncthreads_count(best >= (bound | bit));
    if (leaders < count) continue;
    bound |= bit;
    if (leaders <= count + kSpareLeaders) break;
  }
  return max(bound, Key{1});
}

// The first pass has no `from`, and the last no `to`.
__global__ void __launch_bounds__(kMaxThreads)
    top_k_kernel(const TopK p, const Key* from, int width, int spans, Key* to) {
  extern __shared__ Key candidates[];
  __shared__ int found;
  const int threads = blockDim.x;
  const int64_t row = blockIdx.x / spans;
  const int first = blockIdx.x % spans * kSpan + threadIdx.x;
  if (threadIdx.x == 0) found = 0;
  await_previous();

  Key keys[kItems], best = 0;
  const auto load = [&](auto key_at) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys[i] = key_at(min(first + i * threads, width - 1));
  };
  const auto load_as = [&](DType type) {
    load([&](int index) { return key_of(load_float(p.input, type, row * width + index), p.largest, index); });
  };
  if (from) {
    load([&](int index) { return from[row * width + index]; });
  } else {
    p.type == DType::f32 ? load_as(DType::f32) : load_as(p.type);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i)
    keys[i] = first + i * threads < width ? keys[i] : 0, best = max(best, keys[i]);

  const Key bound = find_bound(best, p.count);
  for (const Key key : keys) {
    if (key >= bound) candidates[atomicAdd(&found, 1)] = key;
  }
  __syncthreads();

  for (int i = threadIdx.x; i < max(found, p.count); i += threads) {
    const Key key = i < found ? candidates[i] : 0;
    const int rank = i < found ? count_above(candidates, found, key) : i;
    if (rank >= p.count) continue;
    const int64_t at = int64_t{blockIdx.x} * p.count + rank, index = ~uint32_t(key);
    if (to) {
      to[at] = key;
    } else {
      p.indices[at] = index;
      store_float(p.values, p.type, at, load_float(p.input, p.type, row * p.width + index));
    }
  }
}

template <class K>
__device__ __forceinline__ void put_in_order(K& higher, K& lower) {
  const K least = min(higher, lower);
  higher = max(higher, lower), lower = least;
}

// For short rows a warp takes a row. Each lane sorts its own keys, and the best of the lanes' first is taken
// again and again.
constexpr int kRowsABlock = 8;

template <int kKeys>
__global__ void short_rows_kernel(const TopK p) {
  const int lane = threadIdx.x % kWarp;
  const int64_t row = int64_t{blockIdx.x} * kRowsABlock + threadIdx.x / kWarp;
  await_previous();
  if (row >= p.rows) return;
  Key keys[kKeys];
#pragma unroll
  for (int i = 0; i < kKeys; ++i) {
    const int index = i * kWarp + lane;
    const float value = load_float(p.input, p.type, row * p.width + min(index, p.width - 1));
    keys[i] = index < p.width ? key_of(value, p.largest, index) : 0;
  }
#pragma unroll
  for (int end = 1; end < kKeys; ++end) {
#pragma unroll
    for (int i = end; i > 0; --i) put_in_order(keys[i - 1], keys[i]);
  }
  uint32_t mine = 0;  // the lower half of the key of this lane's rank
#pragma unroll 1
  for (int rank = 0; rank < p.count; ++rank) {
    const uint32_t high = keys[0] >> 32, low = uint32_t(keys[0]);
    const uint32_t winner =
        __reduce_max_sync(kAllLanes, __reduce_max_sync(kAllLanes, high) == high ? low : 0);
    if (lane == rank) mine = winner;
    if (low != winner) continue;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) keys[i] = i + 1 < kKeys ? keys[i + 1] : 0;
  }
  if (lane >= p.count) return;
  const int64_t at = row * p.count + lane, index = ~mine;
  p.indices[at] = index;
  store_float(p.values, p.type, at, load_float(p.input, p.type, row * p.width + index));
}

// Very many short rows keep the device busy with a thread each, which spares the talk between lanes. A thread
// keeps its best eight keys in order. It sorts each further eight, and merges them in, by sorting networks.
constexpr int kKept = 8, kRowThreads = 128;

// Batcher's odd-even merge sort.
template <class K>
__device__ __forceinline__ void sort_eight(K (&keys)[kKept]) {
  constexpr int kPairs[][2] = {{0, 1}, {2, 3}, {0, 2}, {1, 3}, {1, 2}, {4, 5}, {6, 7}, {4, 6}, {5, 7}, {5, 6},
                               {0, 4}, {1, 5}, {2, 6}, {3, 7}, {2, 4}, {3, 5}, {1, 2}, {3, 4}, {5, 6}};
#pragma unroll
  for (const auto& pair : kPairs) put_in_order(keys[pair[0]], keys[pair[1]]);
}

// A bitonic merge of two sorted lists, of which `best` keeps the better half.
template <class K>
__device__ __forceinline__ void merge_eight(K (&best)[kKept], const K (&others)[kKept]) {
#pragma unroll
  for (int i = 0; i < kKept; ++i) best[i] = max(best[i], others[kKept - 1 - i]);
#pragma unroll
  for (int step = kKept / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if ((i & step) == 0) put_in_order(best[i], best[i + step]);
    }
  }
}

template <class T>
__global__ void thread_rows_kernel(const TopK p) {
  // A half type leaves the lowest byte of the order free for the index.
  using Short = std::conditional_t<sizeof(T) == 2, uint32_t, Key>;
  __shared__ uint8_t chosen[kRowThreads][kKept];
  const int64_t first_row = int64_t{blockIdx.x} * kRowThreads;
  const int rows = min(p.rows - first_row, int64_t{kRowThreads});
  const T* const input = static_cast<const T*>(p.input) + first_row * p.width;
  await_previous();

  const T* const own = input + min(int(threadIdx.x), rows - 1) * p.width;
  Short best[kKept] = {};
#pragma unroll 4
  for (int first = 0; first < p.width; first += kKept) {
    const auto chunk = load_vector<kKept>(own + first);
    Short keys[kKept];
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const Key whole = key_of(chunk.at[i], p.largest, first + i);
      keys[i] = sizeof(T) == 2 ? __byte_perm(whole >> 32, whole, 0x3214) : whole;
    }
    sort_eight(keys);
    merge_eight(best, keys);
  }

  // The block writes its results together, so that neighbouring lanes write neighbouring places.
#pragma unroll
  for (int rank = 0; rank < kKept; ++rank) chosen[threadIdx.x][rank] = ~best[rank];
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kKept; ++turn) {
    const int row = (turn * kRowThreads + threadIdx.x) / kKept, rank = threadIdx.x % kKept;
    const int index = chosen[row][rank];
    const T value = __ldg(input + min(row, rows - 1) * p.width + index);
    if (row >= rows || rank >= p.count) continue;
    const int64_t at = (first_row + row) * p.count + rank;
    p.indices[at] = index;
    static_cast<T*>(p.values)[at] = value;
  }
}

bool suits_thread_rows(const TopK& p) {
  return has_short_rows(p.width, p.count) && p.count <= kKept &&
         p.rows >= 4 * kWarp * properties().multiprocessors && p.width % kKept == 0 &&
         reinterpret_cast<uintptr_t>(p.input) % (kKept * size_of(p.type)) == 0;
}

int64_t kept_keys(const TopK& p) { return int64_t{p.rows} * ceil_div(p.width, kSpan) * p.count; }

}  // namespace

int64_t workspace_bytes(const TopK& p) { return p.width > kSpan ? 2 * kept_keys(p) * sizeof(Key) : 0; }

void select(const TopK& p, void* workspace, Stream stream) {
  if (p.count == 0) return;
  if (suits_thread_rows(p)) {
    const Grid grid{dim3(ceil_div(p.rows, kRowThreads)), dim3(kRowThreads)};
    return visit_float(p.type, [&]<class T>(T) { launch(thread_rows_kernel<T>, grid, stream, p); });
  }
  if (has_short_rows(p.width, p.count)) {
    const Grid grid{dim3(ceil_div(p.rows, kRowsABlock)), dim3(kRowsABlock * kWarp)};
    return launch(p.width <= 4 * kWarp ? short_rows_kernel<4> : short_rows_kernel<8>, grid, stream, p);
  }
  const Key* from = nullptr;
  for (int width = p.width, spans = 0, pass = 0; spans != 1; width = spans * p.count, ++pass) {
    spans = ceil_div(width, kSpan);
    Key* const to = spans == 1 ? nullptr : static_cast<Key*>(workspace) + pass % 2 * kept_keys(p);
    const int blocks = narrow<int>(int64_t{p.rows} * spans, "the number of thread blocks");
    // The fewer elements a thread has, the closer is the bound.
    const int threads = std::clamp(ceil_div(width, kItems * kWarp) * kWarp,
                                   ceil_div(std::min(width, 4 * p.count), kWarp) * kWarp, kMaxThreads);
    const int bytes = (p.count + kSpareLeaders) * kItems * sizeof(Key);
    launch(top_k_kernel, {dim3(blocks), dim3(threads), bytes}, stream, p, std::exchange(from, to), width,
           spans, to);
  }
}

}  // namespace spillway::cuda
