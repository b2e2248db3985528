#include "offload/split.h"

#include <algorithm>

namespace spillway::offload {
namespace {

constexpr double kDecay = 0.8;
constexpr double kMostCredit = 4, kMostDebt = 2;
constexpr int kShortestRest = 16, kLongestRest = 2048;

}  // namespace

MissSplit::MissSplit(std::optional<bool> cpu_execution, bool gpu_reads_host)
    : adapts_(gpu_reads_host && cpu_execution != false),
      may_rest_(!cpu_execution),
      share_(cpu_execution == false ? 0
             : gpu_reads_host       ? 0.5f
                                    : 1),
      next_rest_(kShortestRest) {}

void MissSplit::observe(const Step& step) {
  if (!adapts_) return;
  if (resting_ > 0) {
    --resting_;
    return;
  }
  if (step.pcie.seconds <= 0) return;
  const auto rate = [](Lane& sum, const Lane& seen) {
    sum = {sum.bytes * kDecay + seen.bytes, sum.seconds * kDecay + seen.seconds};
    return sum.seconds > 0 ? sum.bytes / sum.seconds : 0;
  };
  // Each rate includes its lane's latency, so the share settles where both lanes finish together.
  const double cpu_rate = rate(cpu_, step.cpu), pcie_rate = rate(pcie_, step.pcie);
  share_ = static_cast<float>(std::clamp(cpu_rate / (cpu_rate + pcie_rate), may_rest_ ? 0.05 : 0.25, 0.95));

  // On a busy host a worker stalls for as long whatever its share, so only leaving the CPU out helps.
  const double alone = (step.cpu.bytes + step.pcie.bytes) / pcie_rate;
  credit_ = std::min(kMostCredit, credit_ + 1 - step.waited / alone);
  if (credit_ == kMostCredit) next_rest_ = kShortestRest;
  if (may_rest_ && credit_ < -kMostDebt) {
    resting_ = next_rest_;
    next_rest_ = std::min(kLongestRest, 2 * next_rest_);
    credit_ = 0;
    cpu_ = {};
  }
}

}  // namespace spillway::offload
