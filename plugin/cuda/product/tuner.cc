#include "cuda/product/tuner.h"

#include <algorithm>

#include "cuda/product/task.h"
#include "cuda/runtime/graph.h"
#include "cuda/runtime/memory.h"

namespace spillway::cuda {
namespace {

constexpr int64_t kColdBytes = 128 << 20;  // of weights in rotation, so that none stay in L2
constexpr int kMostCopies = 48, kRounds = 3;
constexpr double kLeastGain = 0.03;  // less could be noise

std::vector<Tactic> rivals(int rows) {
  std::vector<Tactic> list;
  if (rows > kFewRows) list.push_back({Tactic::Kernel::many_rows});
  for (int warps = 2; warps <= kMostWarps; warps *= 2) {
    for (int stages = 1; stages <= kMostStages; ++stages)
      list.push_back({Tactic::Kernel::few_rows, warps, stages});
  }
  return list;
}

}  // namespace

Tactics tune(PackedMatMul problem, const std::shared_ptr<Budget>& budget) {
  Tactics best{};
  Bank& weights = problem.weights;
  const auto aligned = [](int64_t bytes) { return round_up(bytes, int64_t{256}); };
  const int64_t scale_bytes = aligned(weights.scaling.count * sizeof(float));  // enough for zero points too
  const int64_t copy_bytes = 2 * scale_bytes + aligned(weights.rows * weights.row_bytes());
  const int64_t copies = std::clamp<int64_t>(kColdBytes / copy_bytes, 1, kMostCopies);
  const int64_t column_bytes = int64_t{size_of(problem.type)} << (best.size() - 1);
  const int64_t bytes = copies * copy_bytes + (weights.columns + weights.rows) * column_bytes;

  const Owned<uint8_t> memory = allocate_within(budget, bytes, "measuring tactics");
  const Owned<CUstream_st> stream = create_stream();
  clear(memory.get(), bytes, stream.get());
  problem.input = memory.get() + copies * copy_bytes;
  problem.output = memory.get() + bytes - weights.rows * column_bytes;

  const auto seconds = [&](Tactic tactic) {
    problem.tactic = tactic;
    const auto launch = [&] {
      for (int64_t copy = 0; copy < copies; ++copy) {
        weights.planes[kScales].data = memory.get() + copy * copy_bytes;
        weights.planes[kZeros].data = weights.planes[kScales].data + scale_bytes;
        weights.planes[kCodes].data = weights.planes[kZeros].data + scale_bytes;
        matmul(problem, stream.get());
      }
    };
    return least_seconds(launch, kRounds, stream.get());
  };

  for (size_t i = 0; i < best.size(); ++i) {
    problem.rows = 1 << i;
    double to_beat = seconds({}) * (1 - kLeastGain);
    for (const Tactic& rival : rivals(problem.rows)) {
      if (const double time = seconds(rival); time < to_beat) best[i] = rival, to_beat = time;
    }
  }
  return best;
}

}  // namespace spillway::cuda
