// A merge sort that keeps only the best `count` of each line:
//
//     1. sort_kernel      blocks sort runs of up to kTile elements in shared memory
//     2. merge_kernel     pairs of runs are merged and cut to `count`, until a line is one run
//     3. deliver_kernel   the values and their indices are written
#include "cuda/onnx/standard/elements.cuh"
#include "cuda/onnx/standard/sort.h"

namespace spillway::cuda {
namespace {

constexpr int kTile = 2048, kSortThreads = 512;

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

  // An unsigned number that orders as the element does. Both zeros are equal, and NaN is the largest.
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
    const bool other_is_first =
        run % 2 ? !item.precedes(other) : other.precedes(item);  // ties go to the even run
    if (other_is_first) {
      low = middle + 1;
    } else {
      high = middle;
    }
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

}  // namespace spillway::cuda
