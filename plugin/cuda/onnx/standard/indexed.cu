#include "cuda/onnx/standard/elements.cuh"
#include "cuda/onnx/standard/indexed.h"

namespace spillway::cuda {
namespace {

constexpr int64_t kNowhere = -1;
constexpr int kItems = 4;               // words that a thread keeps in flight
constexpr int64_t kFewWords = 1 << 17;  // so many are copied soonest by a thread each

__device__ int64_t locate(const Lookup& p, int64_t entry, Fault* fault) {
  Offsets at = p.walk.locate(entry);
#pragma unroll 1
  for (int i = 0; i < p.depth; ++i) {
    const int64_t given = p.index_type == DType::i64 ? static_cast<const int64_t*>(p.indices)[at.b + i]
                                                     : static_cast<const int32_t*>(p.indices)[at.b + i];
    const int64_t index = given < 0 ? given + p.axes[i].extent : given;
    if (index < 0 || index >= p.axes[i].extent) {
      report(fault, Fault::index_out_of_range, given);
      return kNowhere;
    }
    at.a += index * p.axes[i].stride;
  }
  return at.a;
}

// The place along an axis of the source that an index, counted from its start, reads.
__device__ int64_t fold_back(Padding::Mode mode, const Padding::Axis& axis, int64_t index) {
  if (index >= 0 && index < axis.extent) return index;
  if (mode == Padding::constant) return kNowhere;
  if (mode == Padding::edge) return index < 0 ? 0 : axis.extent - 1;
  const int64_t phase = axis.period.remainder(magnitude(index)), back = axis.period.value - phase;
  return mode == Padding::reflect ? min(phase, back) : index < 0 && phase != 0 ? back : phase;
}

// `entry` counts over the axes from `first_axis` on.
__device__ int64_t locate(const Padding& p, int64_t entry, Fault*, int first_axis = 0) {
  int64_t offset = 0;
#pragma unroll 1
  for (int i = first_axis; i < p.rank; ++i) {
    const Padding::Axis& axis = p.axes[i];
    const int64_t outer = axis.padded.quotient(entry);
    const int64_t index = fold_back(p.mode, axis, entry - outer * axis.padded.value - axis.before);
    if (index == kNowhere) return kNowhere;
    offset += index * axis.stride;
    entry = outer;
  }
  return offset;
}

__device__ int64_t locate(const Band& p, int64_t entry, Fault*) {
  const int64_t diagonal = p.columns.remainder(entry) - p.rows.remainder(p.columns.quotient(entry));
  return diagonal >= p.least && diagonal <= p.most ? entry : kNowhere;
}

__device__ int64_t locate(const Reversal& p, int64_t entry, Fault* fault) {
  const int64_t outer = p.inner.quotient(entry), inner = entry - outer * p.inner.value;
  const int64_t step = p.batch_first ? inner : outer, length = p.lengths[p.batch_first ? outer : inner];
  if (length < 0 || length > p.steps) {
    report(fault, Fault::sequence_length, length);
    return kNowhere;
  }
  return step < length ? entry + (length - 1 - 2 * step) * (p.batch_first ? 1 : p.inner.value) : entry;
}

__device__ int64_t locate(const CacheWrite& p, int64_t entry, Fault* fault) {
  const int64_t line = p.steps.quotient(entry), start = p.starts ? p.starts[p.groups.quotient(line)] : 0;
  if (start < 0 || (!p.circular && start > p.capacity.value - p.steps.value)) {
    report(fault, Fault::sequence_length, start);
    return kNowhere;
  }
  const int64_t slot = p.capacity.remainder(start) + entry - line * p.steps.value;
  return line * p.capacity.value + (slot < p.capacity.value ? slot : slot - p.capacity.value);
}

// The entries, cut into words.
struct Words : Entries {
  int word_bytes;
  Divisor per_entry;
  int64_t total;

  Words(const Entries& entries, int size)
      : Entries(entries), word_bytes(size), per_entry(bytes / size), total(count * per_entry.value) {}

  template <class Mapping>
  __device__ int64_t place(const Mapping& mapping, int64_t word) const {
    const int64_t entry = per_entry.quotient(word), found = locate(mapping, entry, fault);
    return found == kNowhere ? kNowhere : word + (found - entry) * per_entry.value;
  }
};

template <class Mapping, bool kScatter>
__global__ void move_kernel(const __grid_constant__ Words p, const __grid_constant__ Mapping mapping) {
  const int64_t first = thread_item(), step = int64_t{gridDim.x} * blockDim.x;
  await_previous();
  int64_t places[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i)
    places[i] = first + i * step < p.total ? p.place(mapping, first + i * step) : kNowhere;
  visit_word<1, kVectorBytes>(p.word_bytes, [&]<class Word>(Word) {
    const uint64_t filler[] = {p.filler, p.filler};
    Word words[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      memcpy(&words[i], filler, sizeof(Word));
      if (places[i] != kNowhere)
        words[i] = static_cast<const Word*>(p.from)[kScatter ? first + i * step : places[i]];
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (kScatter ? places[i] == kNowhere : first + i * step >= p.total) continue;
      static_cast<Word*>(p.to)[kScatter ? places[i] : first + i * step] = words[i];
    }
  });
}

template <bool kScatter, class Mapping>
void move(const Entries& entries, const Mapping& mapping, Stream stream) {
  const Words words(entries, widest_word(entries.to, entries.from, entries.bytes));
  launch(move_kernel<Mapping, kScatter>,
         thread_per_item(ceil_div(words.total, words.total <= kFewWords ? 1 : kItems)), stream, words,
         mapping);
}

// For entries of one word. Rows are cut into stretches. Each lane locates one, which is the costly part, and
// then its warp copies the 32 of them, several at once.
constexpr int kWordsALane = 2, kStretch = kWordsALane * kWarp, kStretchesAtOnce = 8;

template <class Word>
__global__ void pad_rows_kernel(const Entries p, const __grid_constant__ Padding padding, Divisor stretches,
                                int64_t rows) {
  const Padding::Axis& axis = padding.axes[0];
  const int width = static_cast<int>(axis.padded.value), before = static_cast<int>(axis.before);
  const int64_t my_row = stretches.quotient(thread_item());
  const bool exists = my_row < rows;
  const int64_t my_source = exists ? locate(padding, my_row, nullptr, 1) : kNowhere;
  const int my_first = exists ? static_cast<int>(thread_item() - my_row * stretches.value) * kStretch : width;
  const int lane = threadIdx.x % kWarp;
  await_previous();

#pragma unroll 1
  for (int start = 0; start < kWarp; start += kStretchesAtOnce) {
    Word words[kStretchesAtOnce][kWordsALane];
    int first[kStretchesAtOnce];
#pragma unroll
    for (int s = 0; s < kStretchesAtOnce; ++s) {
      const int64_t source = __shfl_sync(kAllLanes, my_source, start + s);
      first[s] = __shfl_sync(kAllLanes, my_first, start + s) + lane;
#pragma unroll
      for (int i = 0; i < kWordsALane; ++i) {
        const int column = first[s] + i * kWarp;
        int index = column - before;
        if (padding.mode != Padding::constant && column < width) index = fold_back(padding.mode, axis, index);
        const bool is_read = source != kNowhere && unsigned(index) < unsigned(axis.extent);
        words[s][i] =
            is_read ? static_cast<const Word*>(p.from)[source + index] : static_cast<Word>(p.filler);
      }
    }
#pragma unroll
    for (int s = 0; s < kStretchesAtOnce; ++s) {
      Word* const to = static_cast<Word*>(p.to) + __shfl_sync(kAllLanes, my_row, start + s) * width;
#pragma unroll
      for (int i = 0; i < kWordsALane; ++i) {
        if (first[s] + i * kWarp < width) to[first[s] + i * kWarp] = words[s][i];
      }
    }
  }
}

// Whether the last axis is the padded one and long enough for a warp, and the copy was started so.
bool try_padding_rows(const Entries& entries, const Padding& padding, Stream stream) {
  const int64_t width = padding.axes[0].padded.value;
  const bool is_word =
      entries.bytes <= 8 && widest_word(entries.to, entries.from, entries.bytes) == entries.bytes;
  if (padding.rank == 0 || !is_word || width < kWarp || width > 1 << 30 || padding.axes[0].before > 1 << 30)
    return false;
  const int64_t rows = entries.count / width, stretches = ceil_div(width, kStretch);
  visit_word<1, 8>(static_cast<int>(entries.bytes), [&]<class Word>(Word) {
    launch(pad_rows_kernel<Word>, thread_per_item(rows * stretches), stream, entries, padding,
           Divisor(stretches), rows);
  });
  return true;
}

template <class T>
__device__ void update_atomically(T* place, T value, Update update) {
  if constexpr (!std::is_integral_v<T> || std::is_same_v<T, int32_t>) {
    if (update == Update::add) return void(atomicAdd(place, value));
  }
  // Swaps the aligned word around the element.
  using Word = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  using Number = std::conditional_t<std::is_class_v<T>, float, T>;
  const int before = reinterpret_cast<uintptr_t>(place) % sizeof(Word);
  Word* const word = reinterpret_cast<Word*>(reinterpret_cast<char*>(place) - before);
  const Word mask = ~Word{0} >> 8 * (sizeof(Word) - sizeof(T)) << 8 * before;
  for (Word seen = *word, expected = ~seen; seen != expected;) {
    Word bits = (expected = seen) >> 8 * before;
    T element;
    memcpy(static_cast<void*>(&element), &bits, sizeof element);
    const Number a = convert<Number>(element), b = convert<Number>(value);
    element = convert<T>(update == Update::add        ? a + b
                         : update == Update::multiply ? a * b
                         : update == Update::maximum  ? larger(a, b)
                                                      : smaller(a, b));
    memcpy(&bits, &element, sizeof element);
    seen = atomicCAS(word, expected, (expected & ~mask) | (bits << 8 * before & mask));
  }
}

__global__ void update_kernel(const __grid_constant__ Words p, const __grid_constant__ Lookup mapping,
                              Update update, DType type) {
  const int64_t item = thread_item();
  await_previous();
  const int64_t place = item < p.total ? p.place(mapping, item) : kNowhere;
  if (place == kNowhere) return;
  visit_type<kNumbers>(type, [&]<class T>(T) {
    update_atomically(static_cast<T*>(p.to) + place, static_cast<const T*>(p.from)[item], update);
  });
}

}  // namespace

void gather(const Entries& entries, const std::variant<Lookup, Padding, Band, Reversal>& mapping,
            Stream stream) {
  const Padding* const padding = std::get_if<Padding>(&mapping);
  if (padding && try_padding_rows(entries, *padding, stream)) return;
  std::visit([&](const auto& chosen) { move<false>(entries, chosen, stream); }, mapping);
}

void scatter(const Entries& entries, const std::variant<Lookup, CacheWrite>& mapping, Stream stream) {
  std::visit([&](const auto& chosen) { move<true>(entries, chosen, stream); }, mapping);
}

void scatter(const Entries& entries, const Lookup& mapping, Update update, DType type, Stream stream) {
  const Words words(entries, size_of(type));
  launch(update_kernel, thread_per_item(words.total), stream, words, mapping, update, type);
}

}  // namespace spillway::cuda
