#include <span>

#include "cuda/onnx/rearrange.h"
#include "cuda/onnx/standard/elements.cuh"

namespace spillway::cuda {
namespace {

constexpr int64_t kFewWords = 1 << 16;  // so many are copied soonest by a thread each
constexpr int kTileWarps = 8, kLeastTileSide = 16;

template <class Word, int kItems>
__global__ void copy_kernel(Word* to, const Word* from, const __grid_constant__ Walk walk) {
  const int64_t first = int64_t{blockIdx.x} * kItems * blockDim.x + threadIdx.x;
  Offsets at[kItems];
  Word words[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) at[i] = walk.locate(min(first + i * blockDim.x, walk.count - 1));
  await_previous();
#pragma unroll
  for (int i = 0; i < kItems; ++i) words[i] = from[at[i].a];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (first + i * blockDim.x < walk.count) to[at[i].b] = words[i];
  }
}

// The source is contiguous along `read`, and the destination along `written`.
struct Transposition {
  Walk::Axis read, written;
  Divisor read_tiles, written_tiles;
  Walk others;
};

template <class Word>
constexpr int kTileSide = sizeof(Word) <= 4 ? 2 * kWarp : kWarp;

template <class Word>
__global__ void transpose_kernel(Word* to, const Word* from, const __grid_constant__ Transposition p) {
  constexpr int kSide = kTileSide<Word>, kRows = kSide / kTileWarps, kColumns = kSide / kWarp;
  __shared__ Word tile[kSide][kSide + std::max<int>(4 / sizeof(Word), 1)];
  const int64_t strip = p.read_tiles.quotient(blockIdx.x);
  const int64_t x = p.read_tiles.remainder(blockIdx.x) * kSide, y = p.written_tiles.remainder(strip) * kSide;
  const int width = min(p.read.extent - x, int64_t{kSide}),
            height = min(p.written.extent - y, int64_t{kSide});
  const int lane = threadIdx.x, warp = threadIdx.y;
  const Offsets at = p.others.locate(p.written_tiles.quotient(strip));
  from += at.a + (y + warp) * p.written.stride.a + x + lane;
  to += at.b + (x + warp) * p.read.stride.b + y + lane;
  const auto each = [&](int rows, int columns, auto body) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int row = i / kColumns * kTileWarps, column = i % kColumns * kWarp;
      if (row + warp < rows && column + lane < columns) body(i, row, column);
    }
  };
  Word words[kRows * kColumns] = {};
  await_previous();
  each(height, width,
       [&](int i, int row, int column) { words[i] = from[row * p.written.stride.a + column]; });
  each(kSide, kSide, [&](int i, int row, int column) { tile[row + warp][column + lane] = words[i]; });
  __syncthreads();
  each(width, height, [&](int, int row, int column) {
    to[row * p.read.stride.b + column] = tile[column + lane][row + warp];
  });
}

// Whether the copy suits tiles, and so was started.
bool try_transposing(void* to, const void* from, int element_bytes, const Walk& walk, Stream stream) {
  const auto find = [&](int64_t Offsets::* side) {
    return std::find_if(walk.axes, walk.axes + walk.rank,
                        [&](const Walk::Axis& axis) {
                          return axis.stride.*side == 1 && axis.extent >= kLeastTileSide;
                        }) -
           walk.axes;
  };
  const int read = find(&Offsets::a), written = find(&Offsets::b);
  if (walk.count <= kFewWords || read == written || std::max(read, written) == walk.rank || element_bytes > 8)
    return false;
  visit_word<1, 8>(element_bytes, [&]<class Word>(Word) {
    Transposition p{walk.axes[read], walk.axes[written], ceil_div(walk.axes[read].extent, kTileSide<Word>),
                    ceil_div(walk.axes[written].extent, kTileSide<Word>)};
    for (int i = 0; i < walk.rank; ++i) {
      if (i != read && i != written) p.others.wrap(walk.axes[i].extent, walk.axes[i].stride);
    }
    const int blocks = narrow<int>(p.read_tiles.value * p.written_tiles.value * p.others.count,
                                   "the number of thread blocks");
    launch(transpose_kernel<Word>, {dim3(blocks), dim3(kWarp, kTileWarps)}, stream, static_cast<Word*>(to),
           static_cast<const Word*>(from), p);
  });
  return true;
}

// Where the elements of one aligned vector of the destination are in the source, from its first.
struct Pattern {
  int64_t offsets[kVectorBytes];
};

// A thread gathers a vector. Its neighbours read the same lines, which L1 holds.
template <class Word>
__global__ void gather_vectors_kernel(Word* to, const Word* from, const __grid_constant__ Pattern pattern,
                                      const __grid_constant__ Walk vectors) {
  const int64_t item = thread_item();
  const Offsets at = vectors.locate(min(item, vectors.count - 1));
  await_previous();
  Vector<Word> words;
#pragma unroll
  for (int i = 0; i < kVectorBytes / int{sizeof(Word)}; ++i) words.at[i] = from[at.a + pattern.offsets[i]];
  if (item < vectors.count) store_vector(to + at.b, words);
}

// Whether the destination's innermost axes make whole vectors, and the copy was started so.
bool try_gathering_vectors(void* to, const void* from, int element_bytes, const Walk& walk, Stream stream) {
  const int size = kVectorBytes / element_bytes;
  if (walk.count <= kFewWords || size < 2 || walk.axes[0].stride.a == 1 || !vector_aligned(to)) return false;
  Pattern pattern{};
  Walk vectors;
  int filled = 1;  // elements of the pattern
  for (const Walk::Axis& axis : std::span(walk.axes, walk.rank)) {
    const int64_t taken = std::min<int64_t>(axis.extent, size / filled);
    const bool fits =
        filled < size ? axis.stride.b == filled && (size / filled) % taken == 0 && axis.extent % taken == 0
                      : axis.stride.b % size == 0;
    if (!fits) return false;
    for (int i = filled; i < filled * taken; ++i)
      pattern.offsets[i] = pattern.offsets[i - filled] + axis.stride.a;
    filled *= static_cast<int>(taken);
    vectors.wrap(axis.extent / taken, {axis.stride.a * taken, axis.stride.b * taken});
  }
  visit_word<1, 8>(element_bytes, [&]<class Word>(Word) {
    launch(gather_vectors_kernel<Word>, thread_per_item(vectors.count), stream, static_cast<Word*>(to),
           static_cast<const Word*>(from), pattern, vectors);
  });
  return true;
}

}  // namespace

void copy_strided(void* to, const void* from, int element_bytes, const Walk& walk, Stream stream) {
  if (walk.count == 0 || try_transposing(to, from, element_bytes, walk, stream)) return;
  if (try_gathering_vectors(to, from, element_bytes, walk, stream)) return;
  const Walk::Axis& inner = walk.axes[0];
  const bool contiguous = inner.stride.a == 1 && inner.stride.b == 1;
  const int64_t run_bytes = element_bytes * (contiguous ? inner.extent : 1);
  int64_t sizes = run_bytes;
  for (int i = contiguous; i < walk.rank; ++i) {
    sizes |= walk.axes[i].stride.a * element_bytes | walk.axes[i].stride.b * element_bytes;
  }
  visit_word<1, kVectorBytes>(widest_word(to, from, sizes), [&]<class Word>(Word) {
    const auto words = [&](int64_t elements) { return elements * element_bytes / int64_t{sizeof(Word)}; };
    Walk wide;
    wide.wrap(run_bytes / sizeof(Word), {1, 1});
    for (int i = contiguous; i < walk.rank; ++i) {
      wide.wrap(walk.axes[i].extent, {words(walk.axes[i].stride.a), words(walk.axes[i].stride.b)});
    }
    constexpr int kItems = std::min<int>(kVectorBytes / sizeof(Word), 4);
    const bool few = wide.count <= kFewWords;
    launch(few ? copy_kernel<Word, 1> : copy_kernel<Word, kItems>,
           thread_per_item(ceil_div(wide.count, few ? 1 : kItems)), stream, static_cast<Word*>(to),
           static_cast<const Word*>(from), wide);
  });
}

}  // namespace spillway::cuda
