#include "experts/policy/split.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace spillway::offload {
namespace {

constexpr double kDecay = 0.8;
// In steps of PCIe alone. A CPU in good standing is forgiven two stalls in a row, and one on trial none.
constexpr double kMostCredit = 2, kMostDebt = 1, kMostLoss = 1.5;
// Sharing a step has costs that `waited` does not see, so a CPU that saves less than this is losing time.
constexpr double kLeastGain = 0.05;
constexpr int kShortestRest = 32, kLongestRest = 2048;

// First guesses: a thread's seconds for a byte and a route, and how many routes cost as much as reading.
constexpr double kRouteSeconds = 1 / 15e9, kRoutesToRead = 10;
// Batches whose routes an expert vary by less than this say little about the cost of a route.
constexpr double kLeastVariance = 0.25;

}  // namespace

void Lane::blend(const Lane& seen) { *this = {bytes * kDecay + seen.bytes, seconds * kDecay + seen.seconds}; }

MissSplit::MissSplit(std::optional<bool> cpu_execution)
    : adapts_(cpu_execution != false),
      may_rest_(!cpu_execution),
      share_(adapts_ ? 0.5f : 0),
      next_rest_(kShortestRest) {}

float MissSplit::patience() const {
  return adapts_ && may_rest_ && pcie_.rate() > 0 ? static_cast<float>(3 / pcie_.rate()) : INFINITY;
}

void MissSplit::observe(const Step& step) {
  if (!adapts_) return pcie_.blend(step.pcie);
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

CpuCost::CpuCost(int threads)
    : guess_(kRouteSeconds / threads), per_byte_(kRoutesToRead * guess_), per_route_(guess_) {}

double CpuCost::seconds(double bytes, double routed_bytes) const {
  return per_byte_ * bytes + per_route_ * routed_bytes;
}

void CpuCost::observe(double bytes, double routed_bytes, double seconds) {
  const double x = routed_bytes / bytes, y = seconds / bytes;
  const auto blend = [&](double& sum, double value) { sum = sum * kDecay + bytes * value; };
  blend(weight_, 1), blend(x_, x), blend(y_, y), blend(xx_, x * x), blend(xy_, x * y);
  const double mean_x = x_ / weight_, mean_y = y_ / weight_;
  const double variance = xx_ / weight_ - mean_x * mean_x, covariance = xy_ / weight_ - mean_x * mean_y;
  // Ridge regression, towards the line through the means that keeps the two costs in their present ratio.
  const double assumed = per_route_ * mean_y / this->seconds(1, mean_x);
  const double slope = (covariance + kLeastVariance * assumed) / (variance + kLeastVariance);
  per_route_ = std::clamp(slope, mean_y / (mean_x + 64), mean_y / (mean_x + 1));
  per_byte_ = mean_y - per_route_ * mean_x;
}

void CpuCost::fade() {
  if (seconds(1, 1) <= (kRoutesToRead + 1) * guess_) return;
  for (double* value : {&per_byte_, &per_route_, &y_, &xy_}) *value *= 0.99;
}

// The link's first guess is modest, and weighs so little that one observation replaces it.
BatchSplit::BatchSplit(std::optional<bool> cpu_execution, int threads)
    : cpu_execution_(cpu_execution), cpu_(threads), pcie_{3e6, 1e-4} {}

size_t BatchSplit::cpu_experts(std::span<const int> routes, int64_t expert_bytes, int64_t queued_bytes,
                               int64_t most_routes) {
  if (cpu_execution_ == false || routes.empty()) return 0;
  const double bytes = double(expert_bytes);
  double cpu_seconds = 0,
         pcie_seconds = (double(queued_bytes) + double(routes.size()) * bytes) / pcie_.rate();
  size_t taken = 0;
  for (; taken < routes.size() && (most_routes -= routes[taken]) >= 0; ++taken) {
    cpu_seconds += cpu_.seconds(bytes, routes[taken] * bytes);
    pcie_seconds -= bytes / pcie_.rate();
    if (cpu_seconds > pcie_seconds && (taken > 0 || !cpu_execution_)) break;
  }
  // A CPU that was found slow is not watched any more, so that finding has to fade.
  if (taken == 0) cpu_.fade();
  return taken;
}

void BatchSplit::observe_cpu(std::span<const int> routes, int64_t expert_bytes, double seconds) {
  const double bytes = double(expert_bytes);
  cpu_.observe(double(routes.size()) * bytes, std::accumulate(routes.begin(), routes.end(), 0.0) * bytes,
               seconds);
}

}  // namespace spillway::offload
