#include <algorithm>
#include <bit>

#include "cuda/attention/merge.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

constexpr int kColumns = 4, kMostLanes = 16, kLaneSplits = kMaxSplits / kMostLanes;
// A short context fills only the first splits. A lane reads so many before it knows whether they are filled.
constexpr int kLikelySplits = 2;

// Neighbouring lanes, 2^`lane_bits` of them, divide the splits of four columns of the output.
template <class T>
__global__ void merge_kernel(const Partials partials, T* output, int items, int head_size, int lane_bits) {
  admit_next();  // a product, whose weights take longer to arrive than this kernel runs
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1), item = thread_item() >> lane_bits;
  const int head = item / (head_size / kColumns), first = head * partials.splits + lane;
  const int count = item < items ? ceil_div(partials.splits - lane, lanes) : 0;
  const Softmax* const softmax = partials.softmax + first;
  const float* const parts = partials.output + int64_t{first - head} * head_size + item * kColumns;
  const auto part_at = [&](int i) { return parts + i * lanes * head_size; };
  for (int i = 0; i < min(count, kLikelySplits); ++i) prefetch(part_at(i));  // an unwritten one is not in L2
  await_previous();

  Softmax states[kLaneSplits];
  Vector<float, kColumns> outputs[kLaneSplits] = {};
#pragma unroll
  for (int i = 0; i < kLaneSplits; ++i) {
    states[i] = i < count ? softmax[i * lanes] : Softmax{kNoScore, 0};
    if (i < kLikelySplits && i < count) outputs[i] = load_vector<kColumns>(part_at(i));
  }
  float peak = kNoScore;
#pragma unroll
  for (int i = 0; i < kLaneSplits; ++i) {
    if (i >= kLikelySplits && states[i].sum != 0) outputs[i] = load_vector<kColumns>(part_at(i));
    if (i < kLikelySplits && states[i].sum == 0) outputs[i] = {};
    peak = fmaxf(peak, states[i].peak);
  }
  for (int step = 1; step < lanes; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));

  float sum = 0;
  Vector<float, kColumns> total{};
#pragma unroll
  for (int i = 0; i < kLaneSplits; ++i) {
    const float weight = fast_exp2(states[i].peak - peak);
    sum += weight * states[i].sum;
    for (int j = 0; j < kColumns; ++j) total.at[j] += weight * outputs[i].at[j];
  }
  for (int step = 1; step < lanes; step *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, step);
    for (float& x : total.at) x += __shfl_xor_sync(kAllLanes, x, step);
  }
  if (lane != 0 || item >= items) return;
  for (float& x : total.at) x = sum == 0 ? 0 : __fdividef(x, sum);
  store_rounded(output + item * kColumns, total);
}

}  // namespace

void merge_splits(const Partials& partials, DType type, void* output, int heads, int head_size,
                  Stream stream) {
  const int items = heads * head_size / kColumns;  // few, or there would be no splits
  const int lanes = std::min(ceil_div(partials.splits, kLikelySplits), kMostLanes);
  const int lane_bits = std::bit_width(unsigned(lanes - 1));
  visit_half(type, [&]<class T>(T) {
    launch(merge_kernel<T>, thread_per_item(int64_t{items} << lane_bits), stream, partials,
           static_cast<T*>(output), items, head_size, lane_bits);
  });
}

}  // namespace spillway::cuda
