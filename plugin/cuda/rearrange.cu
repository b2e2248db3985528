#include "cuda/rearrange.h"
#include "cuda/vector.cuh"

namespace spillway::cuda {
namespace {

template <class Word>
__global__ void copy_kernel(Word* to, const Word* from, const __grid_constant__ Walk walk) {
  const int64_t position = thread_item();
  const Offsets at = walk.locate(position);
  await_previous();
  if (position < walk.count) to[at.b] = from[at.a];
}

template <class Word>
__global__ void gather_kernel(const Gather p) {
  const int64_t words = p.entry_bytes / sizeof(Word), item = thread_item();
  const int64_t entry = item / words, outer = entry / p.count, which = entry - outer * p.count;
  await_previous();
  if (outer >= p.outer) return;
  const int64_t given = p.index_type == DType::i64 ? static_cast<const int64_t*>(p.indices)[which]
                                                   : static_cast<const int32_t*>(p.indices)[which];
  const int64_t index = given < 0 ? given + p.entries : given;
  Word word{};
  if (index >= 0 && index < p.entries) {
    word = static_cast<const Word*>(p.data)[(outer * p.entries + index) * words + item - entry * words];
  } else {
    report(p.fault, Fault::index_out_of_range, given);
  }
  static_cast<Word*>(p.output)[item] = word;
}

// Calls `body` with the widest type whose size divides both addresses and every number or-ed into `sizes`.
template <class Body>
void visit_word(const void* to, const void* from, int64_t sizes, Body&& body) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | sizes;
  if (bits % 16 == 0) return body(uint4{});
  if (bits % 8 == 0) return body(uint64_t{});
  if (bits % 4 == 0) return body(uint32_t{});
  bits % 2 == 0 ? body(uint16_t{}) : body(uint8_t{});
}

}  // namespace

void copy_strided(void* to, const void* from, int element_bytes, const Walk& walk, Stream stream) {
  if (walk.count == 0) return;
  const Walk::Axis& inner = walk.axes[0];
  const bool contiguous = inner.stride.a == 1 && inner.stride.b == 1;
  const int64_t run_bytes = element_bytes * (contiguous ? inner.extent : 1);
  int64_t sizes = run_bytes;
  for (int i = contiguous; i < walk.rank; ++i) {
    sizes |= walk.axes[i].stride.a * element_bytes | walk.axes[i].stride.b * element_bytes;
  }
  visit_word(to, from, sizes, [&]<class Word>(Word) {
    const auto words = [&](int64_t elements) { return elements * element_bytes / int64_t{sizeof(Word)}; };
    Walk wide;
    wide.wrap(run_bytes / sizeof(Word), {1, 1});
    for (int i = contiguous; i < walk.rank; ++i) {
      wide.wrap(walk.axes[i].extent, {words(walk.axes[i].stride.a), words(walk.axes[i].stride.b)});
    }
    launch(copy_kernel<Word>, thread_per_item(wide.count), stream, static_cast<Word*>(to),
           static_cast<const Word*>(from), wide);
  });
}

void gather(const Gather& p, Stream stream) {
  visit_word(p.output, p.data, p.entry_bytes, [&]<class Word>(Word) {
    launch(gather_kernel<Word>, thread_per_item(p.outer * p.count * (p.entry_bytes / sizeof(Word))), stream,
           p);
  });
}

}  // namespace spillway::cuda
