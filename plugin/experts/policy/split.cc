#include "experts/policy/split.h"

#include <algorithm>
#include <cmath>

namespace spillway::offload {
namespace {

constexpr double kDecay = 0.8;
// In steps of PCIe alone. A CPU in good standing is forgiven two stalls in a row, and one on trial none.
constexpr double kMostCredit = 2, kMostDebt = 1, kMostLoss = 1.5;
// Sharing a step has costs that `waited` does not see, so a CPU that saves less than this is losing time.
constexpr double kLeastGain = 0.05;
constexpr int kShortestRest = 32, kLongestRest = 2048;

// Reading and decoding an expert costs the CPU about as much as this many routes through it.
constexpr int kRoutesToRead = 20;

}  // namespace

void Lane::blend(const Lane& seen) { *this = {bytes * kDecay + seen.bytes, seconds * kDecay + seen.seconds}; }

MissSplit::MissSplit(std::optional<bool> cpu_execution, bool gpu_reads_host)
    : adapts_(gpu_reads_host && cpu_execution != false),
      may_rest_(!cpu_execution),
      share_(cpu_execution == false ? 0
             : gpu_reads_host       ? 0.5f
                                    : 1),
      next_rest_(kShortestRest) {}

float MissSplit::patience() const {
  return adapts_ && may_rest_ && pcie_.rate() > 0 ? static_cast<float>(3 / pcie_.rate()) : INFINITY;
}

void MissSplit::observe(const Step& step) {
  if (!adapts_) return;
  if (resting_ > 0) {
    --resting_;
    return;
  }
  if (step.pcie.seconds <= 0) return;
  cpu_.blend(step.cpu), pcie_.blend(step.pcie);
  // Each rate includes its lane's latency, so the share settles where both lanes finish together.
  const double cpu_rate = cpu_.rate(), pcie_rate = pcie_.rate();
  share_ = static_cast<float>(std::clamp(cpu_rate / (cpu_rate + pcie_rate), may_rest_ ? 0.05 : 0.25, 0.95));

  // On a busy host a worker stalls for as long whatever its share, so only leaving the CPU out helps.
  const double alone = (step.cpu.bytes + step.pcie.bytes) / pcie_rate;
  credit_ = std::min(kMostCredit, credit_ - std::min(kMostLoss, step.waited / alone - 1 + kLeastGain));
  if (credit_ == kMostCredit) next_rest_ = kShortestRest;
  if (may_rest_ && credit_ < -kMostDebt) {
    resting_ = next_rest_;
    next_rest_ = std::min(kLongestRest, 4 * next_rest_);
    credit_ = 0;
    cpu_ = {};
  }
}

// The first guesses are modest, and weigh so little that one observation replaces them.
BatchSplit::BatchSplit(std::optional<bool> cpu_execution, int threads)
    : cpu_execution_(cpu_execution), guess_{threads * 1.5e6, 1e-4}, cpu_(guess_), pcie_{3e6, 1e-4} {}

size_t BatchSplit::cpu_experts(std::span<const int> routes, int64_t expert_bytes, int64_t queued_bytes,
                               int64_t most_routes) {
  if (cpu_execution_ == false || routes.empty()) return 0;
  const double bytes = double(expert_bytes);
  double cpu_seconds = 0,
         pcie_seconds = (double(queued_bytes) + double(routes.size()) * bytes) / pcie_.rate();
  size_t taken = 0;
  for (; taken < routes.size() && (most_routes -= routes[taken]) >= 0; ++taken) {
    cpu_seconds += (kRoutesToRead + routes[taken]) * bytes / cpu_.rate();
    pcie_seconds -= bytes / pcie_.rate();
    if (cpu_seconds > pcie_seconds && (taken > 0 || !cpu_execution_)) break;
  }
  // A CPU that was found slow is not watched any more, so that finding has to fade.
  if (taken == 0 && cpu_.rate() < guess_.rate()) cpu_.seconds *= 0.99;
  return taken;
}

void BatchSplit::observe_cpu(std::span<const int> routes, int64_t expert_bytes, double seconds) {
  double work = 0;
  for (int count : routes) work += kRoutesToRead + count;
  cpu_.blend({work * double(expert_bytes), seconds});
}

}  // namespace spillway::offload
