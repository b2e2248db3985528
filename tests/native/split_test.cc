// The division of misses between the CPU and PCIe, against modelled machines.
#include "experts/policy/split.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "run.h"

namespace spillway::offload {
namespace {

constexpr double kBytes = 1e8, kLink = 40e9, kAlone = kBytes / kLink;

// The mean time of a step, over that of PCIe alone. A CPU that takes part also stalls for `stall` seconds.
double run(MissSplit& split, int steps, double cpu_rate, double stall = 0) {
  double total = 0;
  for (int i = 0; i < steps; ++i) {
    const double cpu = kBytes * split.cpu_share(), pcie = kBytes - cpu;
    MissSplit::Step step{{cpu, cpu > 0 ? stall + cpu / cpu_rate : 0}, {pcie, pcie / kLink}};
    total += step.waited = std::max(step.cpu.seconds, step.pcie.seconds);
    split.observe(step);
  }
  return total / steps / kAlone;
}

void the_two_rates_add_up() {
  for (const double cpu_rate : {5e9, 50e9, 200e9}) {
    MissSplit split(std::nullopt);
    run(split, 50, cpu_rate);
    const double time = run(split, 100, cpu_rate);
    require(time < 1.01 * kLink / (kLink + cpu_rate), "at ", cpu_rate, " bytes a second a step takes ", time);
  }
}

void a_host_that_turns_busy_costs_little_and_is_used_again() {
  MissSplit split(std::nullopt);
  run(split, 100, 50e9);
  const double busy = run(split, 10000, 5e9, 10 * kAlone);
  require(busy < 1.02, "on a busy host a step takes ", busy);
  run(split, 2100, 50e9);
  require(run(split, 10, 50e9) < 0.5, "the CPU was not taken back");
}

void one_stall_does_not_cost_the_cpu_its_share() {
  MissSplit split(std::nullopt);
  run(split, 100, 50e9);
  run(split, 1, 50e9, 20 * kAlone);
  require(split.cpu_share() > 0, "the CPU was left out");
}

void a_cpu_that_saves_next_to_nothing_is_left_out() {
  MissSplit split(std::nullopt);
  int used = 0;
  for (int i = 0; i < 10000; ++i) {
    used += split.cpu_share() > 0;
    run(split, 1, 0.051 * kLink);
  }
  require(used < 1000, "the CPU took part in ", used, " steps");
}

void the_option_is_obeyed() {
  MissSplit never(false), always(true);
  run(never, 10, 500e9);
  require(never.cpu_share() == 0, "disabled used the CPU");
  run(always, 100, 1e9, 1);
  require(always.cpu_share() >= 0.25f && always.patience() > 1e9, "enabled left the CPU out");
  require(std::abs(never.link_rate() / kLink - 1) < 1e-6, "the link was not measured");
}

void a_batch_ends_on_both_sides_together() {
  constexpr int64_t kExpert = 2'500'000;
  std::vector<int> routes(96);
  std::iota(routes.begin(), routes.end(), 1);
  for (const double seconds_a_route : {1e-6, 5e-6, 1e-4}) {
    const auto cpu_seconds = [&](size_t count) {
      return std::accumulate(routes.begin(), routes.begin() + count, 20.0 * count) * seconds_a_route;
    };
    const auto seconds = [&](size_t count) {
      return std::max(cpu_seconds(count), double(routes.size() - count) * kExpert / kLink);
    };
    BatchSplit split(std::nullopt, 14);
    size_t taken = 0, best = 0;
    for (int layer = 0; layer < 30; ++layer) {
      taken = split.cpu_experts(routes, kExpert, 0, 1 << 20);
      if (taken > 0) split.observe_cpu({routes.data(), taken}, kExpert, cpu_seconds(taken));
      split.observe_pcie({kBytes, kAlone});
    }
    for (size_t count = 0; count <= routes.size(); ++count)
      best = seconds(count) < seconds(best) ? count : best;
    require(seconds(taken) < 1.05 * seconds(best), "the CPU took ", taken, " experts where ", best,
            " is best");
    require(split.cpu_experts(routes, kExpert, 0, 5) <= 2, "the CPU's memory was passed");
  }
}

void the_cost_of_reading_an_expert_is_learnt() {
  constexpr double kExpert = 2.5e6, kPerRoute = 1e-12;
  for (const double routes_to_read : {3.0, 40.0}) {
    const auto seconds = [&](double routes) { return kExpert * (routes_to_read + routes) * kPerRoute; };
    CpuCost cost(14);
    for (int batch = 0; batch < 40; ++batch)
      cost.observe(kExpert, kExpert * (2 + batch % 3), seconds(2 + batch % 3));
    for (const double routes : {1.0, 30.0}) {
      const double ratio = cost.seconds(kExpert, kExpert * routes) / seconds(routes);
      require(std::abs(ratio - 1) < 0.05, routes, " routes are off by a factor of ", ratio);
    }
  }
}

}  // namespace
}  // namespace spillway::offload

int main() {
  using namespace spillway::offload;
  return spillway::run_tests({the_two_rates_add_up, a_host_that_turns_busy_costs_little_and_is_used_again,
                              one_stall_does_not_cost_the_cpu_its_share,
                              a_cpu_that_saves_next_to_nothing_is_left_out, the_option_is_obeyed,
                              a_batch_ends_on_both_sides_together, the_cost_of_reading_an_expert_is_learnt});
}
