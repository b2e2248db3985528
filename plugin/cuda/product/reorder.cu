#include "cuda/product/reorder.h"
#include "cuda/runtime/vector.cuh"
#include "formats/column_order.h"

namespace spillway::cuda {
namespace {

// A thread a word: an activation, or a byte of codes.
template <class Word>
__global__ void reorder_kernel(const Reordering p) {
  const int64_t width = p.row_bytes / sizeof(Word), item = thread_item(), row = item / width;
  const int index = static_cast<int>(item - row * width);
  await_previous();
  if (row >= p.rows) return;
  const Word* const from = static_cast<const Word*>(p.from) + row * width;
  if constexpr (sizeof(Word) == 1) {
    static_cast<Word*>(p.to)[item] = reordered_byte(from, p.order, p.columns, p.bits, index);
  } else {
    static_cast<Word*>(p.to)[item] = from[p.order[index]];
  }
}

}  // namespace

void reorder(const Reordering& p, Stream stream) {
  const auto kernel = p.bits == 32   ? reorder_kernel<uint32_t>
                      : p.bits == 16 ? reorder_kernel<uint16_t>
                                     : reorder_kernel<uint8_t>;
  launch(kernel, thread_per_item(p.rows * p.row_bytes / ceil_div(p.bits, 8)), stream, p);
}

}  // namespace spillway::cuda
