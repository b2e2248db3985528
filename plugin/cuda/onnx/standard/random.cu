#include "cuda/onnx/standard/elements.cuh"
#include "cuda/onnx/standard/random.h"

namespace spillway::cuda {
namespace {

constexpr int kEach = 4;  // numbers that one counter gives

// Philox-4x32 with ten rounds, by Salmon, Moraes, Dror and Shaw.
__device__ uint4 philox(uint64_t index, uint64_t draw, uint64_t seed) {
  uint4 x{uint32_t(index), uint32_t(index >> 32), uint32_t(draw), uint32_t(draw >> 32)};
  uint2 key{uint32_t(seed), uint32_t(seed >> 32)};
#pragma unroll
  for (int round = 0; round < 10; ++round, key.x += 0x9e3779b9, key.y += 0xbb67ae85) {
    const uint64_t first = uint64_t{0xd2511f53} * x.x, second = uint64_t{0xcd9e8d57} * x.z;
    x = {uint32_t(second >> 32) ^ x.y ^ key.x, uint32_t(second), uint32_t(first >> 32) ^ x.w ^ key.y,
         uint32_t(first)};
  }
  return x;
}

__global__ void random_kernel(const Random p) {
  const int64_t item = thread_item(), first = item * kEach;
  await_previous();
  if (first >= p.count) return;
  const uint4 bits = philox(item, *p.draws, p.seed);
  const auto uniform = [](uint32_t word) { return (word >> 8) * 0x1p-24f; };
  float values[kEach] = {uniform(bits.x), uniform(bits.y), uniform(bits.z), uniform(bits.w)};
#pragma unroll
  for (int i = 0; i < kEach; i += 2) {
    if (p.normal) {  // Box and Muller's transform
      const float radius = sqrtf(-2 * logf(1 - values[i]));
      sincospif(2 * values[i + 1], &values[i], &values[i + 1]);
      values[i] *= radius, values[i + 1] *= radius;
    }
    for (const int j : {i, i + 1}) values[j] = values[j] * p.scale + p.offset;
  }
  put<kReals>(p.output, p.type, first, 1, static_cast<int>(min(p.count - first, int64_t{kEach})), values);
}

__global__ void count_draw_kernel(uint64_t* draws) {
  await_previous();
  ++*draws;
}

}  // namespace

void generate(const Random& p, Stream stream) {
  launch(random_kernel, thread_per_item(ceil_div(p.count, kEach)), stream, p);
  launch(count_draw_kernel, {1, 1}, stream, p.draws);
}

}  // namespace spillway::cuda
