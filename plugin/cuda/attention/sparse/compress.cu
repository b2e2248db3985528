// A block has one token, and a thread one column of the entries. The block of a sequence's first token makes
// all the entries that reach into the ring, and then renews that.
#include "cuda/attention/sparse/compress.h"
#include "cuda/attention/sparse/ragged_token.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

template <class T>
__device__ void close_entry(const CompressedSequence<T>& text, int sequence, int last) {
  __shared__ float entry[kMaxHeadSize];
  const Compress& p = text.p;
  const int size = p.entries.size, column = threadIdx.x;
  float value = column < size ? text.pool(last, column) : 0;
  if (p.norm) value *= rsqrtf(row_sum(value * value) / size + p.epsilon) * p.norm[min(column, size - 1)];
  entry[column] = value;
  __syncthreads();
  if (column < p.turn.pairs) p.turn.apply<T>(text.first_token + last - text.past, column, entry);
  __syncthreads();
  T* const to = static_cast<T*>(p.entries.data) + p.entries.offset(sequence, last / p.entries.ratio);
  if (column < size) to[column] = entry[column];
}

template <class T>
__global__ void __launch_bounds__(kMaxHeadSize) compress_kernel(const __grid_constant__ Compress p) {
  await_previous();
  const RaggedToken token(p.batch, p.pasts, p.entries.pages, blockIdx.x);
  const int slot = p.slots.of_sequence[token.sequence], ratio = p.entries.ratio;
  const bool has_slot = slot >= 0 && slot < p.slots.count;
  if (!has_slot) report(p.batch.fault, Fault::index_out_of_range, slot);
  if (threadIdx.x == 0) p.counts[blockIdx.x] = token.fits && has_slot ? (token.position + 1) / ratio : 0;
  if (!token.fits || !has_slot) return;

  const CompressedSequence<T> text{p, p.slots.data + slot * p.slots.stride, token.first, token.past,
                                   token.total};
  const bool leads = token.position == token.past;
  if (!leads && token.position < token.past + p.reach()) return;
  const int end = leads ? min(token.past + p.reach(), token.total) : token.position + 1;
  for (int last = token.position / ratio * ratio + ratio - 1; last < end; last += ratio) {
    if (token.has_page(last)) close_entry(text, token.sequence, last);
  }
  if (leads && threadIdx.x < p.entries.size) text.keep(threadIdx.x);
}

}  // namespace

void run(const Compress& p, Stream stream) {
  visit_half(p.type, [&]<class T>(T) {
    launch(compress_kernel<T>, {dim3(p.batch.tokens), dim3(round_up(p.entries.size, kWarp))}, stream, p);
  });
}

}  // namespace spillway::cuda
