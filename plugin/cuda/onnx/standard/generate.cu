#include "cuda/onnx/standard/elements.cuh"
#include "cuda/onnx/standard/generate.h"

namespace spillway::cuda {
namespace {

__global__ void fill_kernel(uint8_t* output, int64_t bytes, uint64_t pattern) {
  const int64_t first = thread_item() * kVectorBytes;
  await_previous();
  if (first + kVectorBytes <= bytes && vector_aligned(output)) {
    store_vector(reinterpret_cast<uint64_t*>(output + first), Vector<uint64_t>{pattern, pattern});
  } else {
    for (int i = 0; i < kVectorBytes && first + i < bytes; ++i) output[first + i] = pattern >> i % 8 * 8;
  }
}

template <class Number>
__global__ void progression_kernel(const Progression<Number> p) {
  const int64_t item = thread_item();
  const Number value[] = {p.start + item * p.delta};
  await_previous();
  if (item < p.count) put<kAnyType>(p.output, p.type, item * p.stride, 1, 1, value);
}

__global__ void mark_kernel(const Marks p, Divisor inner) {
  const int64_t item = thread_item(), outer = inner.quotient(item);
  await_previous();
  if (outer >= p.outer) return;
  const int64_t given = p.indices[item], index = given < 0 ? given + p.depth : given;
  if (index < 0 || index >= p.depth) return;
  visit_word<1, 8>(p.element_bytes, [&]<class Word>(Word) {
    static_cast<Word*>(p.output)[(outer * p.depth + index) * p.inner + inner.remainder(item)] = p.pattern;
  });
}

}  // namespace

void fill(void* output, int64_t bytes, uint64_t pattern, Stream stream) {
  launch(fill_kernel, thread_per_item(ceil_div(bytes, kVectorBytes)), stream, static_cast<uint8_t*>(output),
         bytes, pattern);
}

void generate(const Progression<int64_t>& p, Stream stream) {
  launch(progression_kernel<int64_t>, thread_per_item(p.count), stream, p);
}

void generate(const Progression<double>& p, Stream stream) {
  launch(progression_kernel<double>, thread_per_item(p.count), stream, p);
}

void mark(const Marks& p, Stream stream) {
  launch(mark_kernel, thread_per_item(p.outer * p.inner), stream, p, Divisor(p.inner));
}

}  // namespace spillway::cuda
