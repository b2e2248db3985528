// Divides the bytes of missed experts between the CPU and PCIe, by the rates seen while running.
#pragma once

#include <optional>

namespace spillway::offload {

class MissSplit {
 public:
  struct Lane {
    double bytes = 0, seconds = 0;
  };

  // One step's misses, summed over its layers. `waited` sums the slower lane of each.
  struct Step {
    Lane cpu, pcie;
    double waited = 0;
  };

  // `cpu_execution` is the option, with auto as none. Where the GPU cannot read the experts itself, the CPU
  // would have to copy whatever it did not compute, so it does all or nothing.
  MissSplit(std::optional<bool> cpu_execution, bool gpu_reads_host);

  float cpu_share() const { return resting_ > 0 ? 0 : share_; }
  void observe(const Step& step);

 private:
  bool adapts_, may_rest_;
  float share_;
  Lane cpu_, pcie_;              // decayed sums
  double credit_ = 0;            // time saved over PCIe alone, in steps
  int resting_ = 0, next_rest_;  // in steps without the CPU
};

}  // namespace spillway::offload
