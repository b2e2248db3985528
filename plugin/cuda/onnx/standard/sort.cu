// Blocks sort runs in shared memory. Pairs of runs are then merged, and cut to `count`, until a line is one
// run.
#include "cuda/onnx/standard/elements.cuh"
#include "cuda/onnx/standard/sort.h"

namespace spillway::cuda {
namespace {

constexpr int kTile = 2048, kSortThreads = 512, kBoxThreads = 256;

struct alignas(16) Item {
  uint64_t key;    // the better has the higher
  uint32_t index;  // not below the width for padding, whose key is 0

  __device__ bool precedes(const Item& other) const {
    return key != other.key ? key > other.key : index < other.index;
  }
};

// [lines, count, length]
struct Runs {
  Item* items;
  Divisor count, length;
};

// Elements are compared as their bits, moved to the top of a word.
struct Keys : Sort {
  int bytes;
  bool is_signed;
  uint64_t infinity;  // 0 for integers
  Divisor by_inner;

  __device__ int64_t offset(int64_t line, int64_t index, int64_t extent) const {
    return (by_inner.quotient(line) * extent + index) * inner + by_inner.remainder(line);
  }

  __device__ uint64_t key(int64_t line, int64_t index) const {
    constexpr uint64_t kSign = uint64_t{1} << 63;
    uint64_t bits;
    visit_word<1, 8>(bytes, [&]<class Word>(Word) {
      bits = uint64_t{static_cast<const Word*>(input)[offset(line, index, width)]} << (64 - 8 * sizeof(Word));
    });
    const uint64_t size = bits & ~kSign;
    const uint64_t order = !infinity         ? (is_signed ? bits ^ kSign : bits)
                           : size > infinity ? ~uint64_t{0}
                           : bits & kSign    ? kSign - size
                                             : kSign + size;
    return largest ? order : ~order;
  }
};

// A bitonic sort of each `size` neighbours.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const Keys p, int size_log, const Runs to) {
  __shared__ Item items[kTile];
  const int size = 1 << size_log;
  const int64_t first_run = int64_t{blockIdx.x} * (kTile >> size_log), lines = p.outer * p.inner;
  await_previous();
  for (int i = threadIdx.x; i < kTile; i += kSortThreads) {
    const int64_t run = first_run + (i >> size_log), line = to.count.quotient(run);
    const uint32_t index = to.count.remainder(run) * size + (i & (size - 1));
    items[i] = {line < lines && index < p.width ? p.key(line, index) : 0, index};
  }
  for (int merged = 2; merged <= size; merged *= 2) {
    for (int apart = merged / 2; apart > 0; apart /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < kTile / 2; pair += kSortThreads) {
        const int low = 2 * pair - (pair & (apart - 1)),
                  high = low ^ (2 * apart == merged ? merged - 1 : apart);
        const Item a = items[low], b = items[high];
        if (b.precedes(a)) items[low] = b, items[high] = a;
      }
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kTile; i += kSortThreads) {
    const int64_t run = first_run + (i >> size_log), rank = i & (size - 1);
    if (run < lines * to.count.value && rank < to.length.value)
      to.items[run * to.length.value + rank] = items[i];
  }
}

// An item's rank is its own plus the number in the other run that precede it. A missing run is all padding.
__global__ void merge_kernel(const Runs from, const Runs to, int64_t lines) {
  const int64_t half = from.length.quotient(thread_item()), pair = half / 2, line = to.count.quotient(pair);
  const int64_t rank = from.length.remainder(thread_item()), run = 2 * to.count.remainder(pair) + half % 2;
  await_previous();
  if (line >= lines) return;
  const auto read = [&](int64_t which, int64_t at) {
    return which < from.count.value ? from.items[(line * from.count.value + which) * from.length.value + at]
                                    : Item{0, ~0u};
  };
  const Item item = read(run, rank);
  int low = 0;
  for (int high = from.length.value; low < high;) {
    const int middle = (low + high) / 2;
    const Item other = read(run ^ 1, middle);
    (run % 2 ? !item.precedes(other) : other.precedes(item)) ? low = middle + 1 : high = middle;
  }
  if (rank + low < to.length.value) to.items[pair * to.length.value + rank + low] = item;
}

__global__ void deliver_kernel(const Keys p, const Runs from) {
  const int64_t item = thread_item(), line = from.length.quotient(item);
  await_previous();
  if (line >= p.outer * p.inner) return;
  const int64_t index = from.items[item].index, at = p.offset(line, from.length.remainder(item), p.count);
  p.indices[at] = index;
  visit_word<1, 8>(p.bytes, [&]<class Word>(Word) {
    static_cast<Word*>(p.values)[at] = static_cast<const Word*>(p.input)[p.offset(line, index, p.width)];
  });
}

uint64_t infinity_of(DType type) {
  const int exponent_bits = type == DType::f16 ? 5 : type == DType::f64 ? 11 : is_float(type) ? 8 : 0;
  return ((uint64_t{1} << exponent_bits) - 1) << (63 - exponent_bits);
}

struct Box {
  float low[2], high[2];

  __device__ Box(const float* numbers, bool centered) {
    for (int i = 0; i < 2; ++i) {
      const float a = numbers[i], b = numbers[i + 2];
      low[i] = centered ? a - b / 2 : fminf(a, b), high[i] = centered ? a + b / 2 : fmaxf(a, b);
    }
  }

  // Products are rounded, so that an overlap on the threshold falls as it does on a CPU.
  __device__ float area() const { return __fmul_rn(high[0] - low[0], high[1] - low[1]); }

  __device__ bool overlaps(const Box& other, float tolerated) const {
    const auto side = [&](int i) {
      return fmaxf(fminf(high[i], other.high[i]) - fmaxf(low[i], other.low[i]), 0);
    };
    const float common = __fmul_rn(side(0), side(1));
    return common > 0 && common / (area() + other.area() - common) > tolerated;
  }
};

// A block serves one class of one image, and a thread one candidate at a time.
__global__ void __launch_bounds__(kBoxThreads) suppress_kernel(const Suppression p) {
  __shared__ int leaders[kBoxThreads / kWarp];
  const int64_t line = blockIdx.x;
  const float* const scores = p.scores + line * p.count;
  int64_t* const order = p.order + line * p.count;
  const auto box_at = [&](int64_t index) {
    return Box(p.boxes + 4 * (line / p.classes * p.count + index), p.centered);
  };
  await_previous();
  int kept = 0;
  for (int first = 0; first < p.count && kept < p.most && !(p.has_floor && scores[first] <= p.floor);
       first += kBoxThreads) {
    const int mine = first + threadIdx.x;
    bool alive = mine < p.count && (!p.has_floor || scores[mine] > p.floor);
    const int index = alive ? order[mine] : 0;
    const Box box = box_at(index);
    for (int i = 0; i < kept && alive; ++i) alive = !box.overlaps(box_at(order[i]), p.overlap);
    while (kept < p.most) {
      const unsigned living = __ballot_sync(kAllLanes, alive);
      const int leader = __shfl_sync(kAllLanes, index, __ffs(living) - 1);
      if (threadIdx.x % kWarp == 0) leaders[threadIdx.x / kWarp] = living ? leader : -1;
      __syncthreads();
      int best = -1;
      for (const int each : leaders) best = best < 0 ? each : best;
      if (best >= 0 && threadIdx.x == 0) order[kept] = best;
      __syncthreads();
      if (best < 0) break;
      ++kept;
      alive = alive && index != best && !box.overlaps(box_at(best), p.overlap);
    }
  }
  if (threadIdx.x == 0) p.kept[line] = kept;
}

__global__ void list_kept_kernel(const Suppression p, const int64_t* ends, int64_t* triples) {
  const int64_t line = blockIdx.x;
  await_previous();
  for (int i = threadIdx.x; i < p.kept[line]; i += blockDim.x) {
    int64_t* const triple = triples + 3 * (ends[line] - p.kept[line] + i);
    triple[0] = line / p.classes, triple[1] = line % p.classes, triple[2] = p.order[line * p.count + i];
  }
}

Grid block_per_class(const Suppression& p) {
  return {narrow<int>(int64_t{p.batch} * p.classes, "the number of classes"), kBoxThreads};
}

}  // namespace

void sort(const Sort& p, const Scratch& scratch, Stream stream) {
  const int64_t lines = p.outer * p.inner;
  if (lines == 0 || p.count == 0) return;
  const Keys keys{p, size_of(p.type), has(kSigned, p.type), infinity_of(p.type), p.inner};
  const int size_log = Team::log_of(p.width, kTile), size = 1 << size_log;
  const int runs = ceil_div(p.width, size), length = std::min(p.count, size);
  const int64_t bytes = lines * std::bit_ceil<unsigned>(runs) * length * sizeof(Item);
  Runs sorted{static_cast<Item*>(scratch(bytes)), runs, length};
  Item* spare = runs > 1 ? static_cast<Item*>(scratch(bytes)) : nullptr;
  const int blocks = narrow<int>(ceil_div(lines * runs * size, kTile), "the number of thread blocks");
  launch(sort_kernel, {dim3(blocks), kSortThreads}, stream, keys, size_log, sorted);
  while (sorted.count.value > 1) {
    const Runs merged{spare, ceil_div(sorted.count.value, 2),
                      std::min<int64_t>(p.count, 2 * sorted.length.value)};
    launch(merge_kernel, thread_per_item(lines * merged.count.value * 2 * sorted.length.value), stream,
           sorted, merged, lines);
    spare = std::exchange(sorted, merged).items;
  }
  launch(deliver_kernel, thread_per_item(lines * p.count), stream, keys, sorted);
}

void suppress(const Suppression& p, Stream stream) { launch(suppress_kernel, block_per_class(p), stream, p); }

void list_kept(const Suppression& p, const int64_t* ends, int64_t* triples, Stream stream) {
  launch(list_kept_kernel, block_per_class(p), stream, p, ends, triples);
}

}  // namespace spillway::cuda
