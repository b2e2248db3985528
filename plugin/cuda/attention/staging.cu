#include <algorithm>

#include "cuda/attention/sequence.cuh"
#include "cuda/attention/staging.h"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

struct HeadCopies {
  HeadCopy list[5];
};

// A thread takes 16 bytes.
struct HeadChunk {
  int chunk, token, head;

  __device__ HeadChunk(int chunks, int tokens) {
    const int64_t row = thread_item() / chunks;
    chunk = thread_item() - row * chunks, head = row / tokens, token = row - int64_t{head} * tokens;
  }

  __device__ uint4* in(const void* data, const Strides& strides, int bits, int skipped = 0) const {
    const int64_t offset = strides(blockIdx.y, head, skipped + token) * bits / 128;
    return static_cast<uint4*>(const_cast<void*>(data)) + offset + chunk;
  }
};

// A row of blocks is an entry of the batch, and a plane is a copy.
template <class T>
__global__ void copy_heads_kernel(const __grid_constant__ HeadCopies copies, int bits, int chunks) {
  const HeadCopy& copy = copies.list[blockIdx.z];
  const HeadChunk at(chunks, copy.tokens + copy.cleared);
  await_previous();
  if (at.head >= copy.heads) return;
  Vector<T> x{};
  if (at.token < copy.tokens) x = *reinterpret_cast<Vector<T>*>(at.in(copy.from, copy.from_strides, bits));
  if (copy.bias) {
    const Vector<T> bias = static_cast<const Vector<T>*>(copy.bias)[at.head * chunks + at.chunk];
    for (int i = 0; i < kVectorBytes / int{sizeof(T)}; ++i) x.at[i] = float(x.at[i]) + float(bias.at[i]);
  }
  *reinterpret_cast<Vector<T>*>(at.in(copy.to, copy.to_strides, bits)) = x;
}

__global__ void slide_kernel(const __grid_constant__ Attention p, const __grid_constant__ Cache cache) {
  const int bits = p.quantization.bits;
  const HeadChunk at(p.head_size * bits / 128, cache.capacity);
  await_previous();
  const Sequence sequence(p, blockIdx.y);
  const int kept = resident_tokens(p, sequence.dropped + sequence.total);
  if (at.head >= p.kv_heads || at.token >= kept) return;
  *at.in(blockIdx.z ? cache.values : cache.keys, cache.strides, bits) =
      *at.in(blockIdx.z ? p.present.values : p.present.keys, p.present.strides, bits, sequence.total - kept);
}

// A row of blocks is an entry of the batch.
__global__ void add_mask_kernel(KeyMask mask, Bias bias, DType type, int heads, int tokens, int width,
                                void* output) {
  const HeadChunk at(width, tokens);
  const int entry = blockIdx.y, key = at.chunk;
  const int64_t index = mask.strides(entry, at.head, at.token) + key;
  const auto* numbers = static_cast<const int32_t*>(mask.data);
  await_previous();
  if (at.head >= heads) return;
  const bool counts =
      mask.kind == KeyMask::Kind::flags ? numbers[index] != 0
      : mask.kind == KeyMask::Kind::bools
          ? static_cast<const uint8_t*>(mask.data)[index] != 0
          : key < numbers[entry] && (mask.kind == KeyMask::Kind::ends || key >= numbers[gridDim.y + entry]);
  const float added =
      bias.data ? load_float(bias.data, type, bias.strides(entry, at.head, at.token) + key) : 0;
  store_float(output, type, int64_t{entry} * heads * tokens * width + thread_item(),
              added + (counts ? 0 : mask.fill));
}

// A block a row.
__global__ void scatter_kernel(const uint16_t* input, const int32_t* offsets, uint16_t* output,
                               int output_rows, int64_t width, Fault* fault) {
  await_previous();
  const int row = offsets[blockIdx.x];
  if (row < 0 || row >= output_rows) return report(fault, Fault::index_out_of_range, row);
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x)
    output[row * width + i] = input[blockIdx.x * width + i];
}

Grid grid_of(int64_t items, int batch, int planes) {
  Grid grid = thread_per_item(items);
  grid.blocks.y = batch, grid.blocks.z = planes;
  return grid;
}

// A thread 16 bytes.
__global__ void beams_kernel(const BeamGather p) {
  const int chunks = p.head_bytes / kVectorBytes;
  const int64_t item = thread_item(), row = item / chunks, line = row / p.count;
  const int token = row % p.count, head = line % p.heads;
  await_previous();
  if (line >= int64_t{p.batch} * p.heads) return;
  int64_t entry = line / p.heads;
  if (token < p.past) {
    const int beam = p.origins[entry * p.capacity + token];
    if (beam < 0 || beam >= p.beams) return report(p.fault, Fault::index_out_of_range, beam);
    entry += beam - entry % p.beams;
  }
  const int64_t source = ((entry * p.heads + head) * p.capacity + token) * chunks + item % chunks;
  static_cast<uint4*>(p.to)[item] = static_cast<const uint4*>(p.from)[source];
}

}  // namespace

void gather_beams(const BeamGather& p, Stream stream) {
  launch(beams_kernel, thread_per_item(int64_t{p.batch} * p.heads * p.count * (p.head_bytes / kVectorBytes)),
         stream, p);
}

void copy_heads(std::span<const HeadCopy> copies, DType type, int bits, int batch, int head_size,
                Stream stream) {
  HeadCopies all{};
  int count = 0;
  int64_t rows = 0;
  for (const HeadCopy& copy : copies) {
    if (copy.tokens + copy.cleared == 0) continue;
    require_vector_aligned(copy.from, copy.to, copy.bias);
    all.list[count++] = copy;
    rows = std::max(rows, int64_t{copy.heads} * (copy.tokens + copy.cleared));
  }
  const int chunks = head_size * bits / 128;
  visit_float(type, [&]<class T>(T) {
    launch(copy_heads_kernel<T>, grid_of(rows * chunks, batch, count), stream, all, bits, chunks);
  });
}

void add_mask(const KeyMask& mask, const Bias& bias, DType type, int batch, int heads, int tokens, int width,
              void* output, Stream stream) {
  launch(add_mask_kernel, grid_of(int64_t{heads} * tokens * width, batch, 1), stream, mask, bias, type, heads,
         tokens, width, output);
}

void scatter_rows(const void* input, const int32_t* offsets, int rows, void* output, int output_rows,
                  int64_t row_bytes, Fault* fault, Stream stream) {
  clear(output, output_rows * row_bytes, stream);
  launch(scatter_kernel, {dim3(rows), dim3(256)}, stream, static_cast<const uint16_t*>(input), offsets,
         static_cast<uint16_t*>(output), output_rows, row_bytes / 2, fault);
}

void slide_cache(const Attention& p, const Cache& cache, Stream stream) {
  const int64_t chunks = int64_t{p.kv_heads} * cache.capacity * (p.head_size * p.quantization.bits / 128);
  launch(slide_kernel, grid_of(chunks, p.batch, 2), stream, p, cache);
}

}  // namespace spillway::cuda
