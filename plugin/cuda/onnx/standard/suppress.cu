// Greedy non-maximum suppression, of boxes that are sorted by their scores.
#include "cuda/onnx/standard/suppress.h"
#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {
namespace {

constexpr int kBoxThreads = 256;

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
    // 1. Each thread tests its candidate against the boxes kept so far.
    const int mine = first + threadIdx.x;
    bool alive = mine < p.count && (!p.has_floor || scores[mine] > p.floor);
    const int index = alive ? order[mine] : 0;
    const Box box = box_at(index);
    for (int i = 0; i < kept && alive; ++i) alive = !box.overlaps(box_at(order[i]), p.overlap);
    // 2. The best that survives is kept, and suppresses others, until none is left.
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

void suppress(const Suppression& p, Stream stream) { launch(suppress_kernel, block_per_class(p), stream, p); }

void list_kept(const Suppression& p, const int64_t* ends, int64_t* triples, Stream stream) {
  launch(list_kept_kernel, block_per_class(p), stream, p, ends, triples);
}

}  // namespace spillway::cuda
