// Divides missed experts between the CPU and PCIe, by the rates seen while running.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace spillway::offload {

// In bytes a second, until one has been measured.
inline constexpr double kUsualLinkRate = 40e9;

// Work done by the CPU or by the link, and the time that it took.
struct Lane {
  double bytes = 0, seconds = 0;

  // Adds to sums in which older work counts less and less.
  void blend(const Lane& seen);
  double rate() const { return seconds > 0 ? bytes / seconds : 0; }
};

// In a decode step each missed expert is divided, by rows.
class MissSplit {
 public:
  // One step's misses, summed over its layers. `waited` sums the slower lane of each.
  struct Step {
    Lane cpu, pcie;
    double waited = 0;
  };

  explicit MissSplit(std::optional<bool> cpu_execution);  // the option, with auto as none

  double link_rate() const { return pcie_.seconds > 0 ? pcie_.rate() : kUsualLinkRate; }

  float cpu_share() const { return resting_ > 0 ? 0 : share_; }
  // How many seconds a missed byte the CPU may take before it counts as stalled; infinite if it cannot be
  // spared.
  float patience() const;
  void observe(const Step& step);

 private:
  bool adapts_, may_rest_;
  float share_;
  Lane cpu_, pcie_;              // decayed sums
  double credit_ = 0;            // time saved over PCIe alone, in steps
  int resting_ = 0, next_rest_;  // in steps without the CPU
};

// The CPU's time for a batch: so much for each byte of experts that it reads, and so much more for each route
// through that byte. Both are fitted to recent batches by least squares.
class CpuCost {
 public:
  explicit CpuCost(int threads);

  double seconds(double bytes, double routed_bytes) const;
  void observe(double bytes, double routed_bytes, double seconds);
  void fade();  // a little towards the first guess, if it is slower than that

 private:
  double guess_, per_byte_, per_route_;
  // Decayed sums over batches, of x: routes an expert, and y: seconds a byte.
  double weight_ = 0, x_ = 0, y_ = 0, xx_ = 0, xy_ = 0;
};

// In a batch the CPU takes whole experts: those with the fewest routes, since the link's time for an expert
// does not depend on its routes and the CPU's does.
class BatchSplit {
 public:
  BatchSplit(std::optional<bool> cpu_execution, int threads);

  // How many of the first experts the CPU should take, so that it ends when the link does. `routes` ascends,
  // the link has `queued_bytes` to copy first, and the CPU has room for `most_routes`.
  size_t cpu_experts(std::span<const int> routes, int64_t expert_bytes, int64_t queued_bytes,
                     int64_t most_routes);

  void observe_cpu(std::span<const int> routes, int64_t expert_bytes, double seconds);
  void observe_pcie(const Lane& seen) { pcie_.blend(seen); }
  double link_rate() const { return pcie_.rate(); }

 private:
  std::optional<bool> cpu_execution_;
  CpuCost cpu_;
  Lane pcie_;
};

}  // namespace spillway::offload
