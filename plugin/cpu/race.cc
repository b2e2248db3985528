#include "cpu/race.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

namespace spillway::cpu {
namespace {

// Between 0 and 1: the high bits of SplitMix64.
double chance_of(uint64_t stream, int64_t token) {
  uint64_t bits = static_cast<uint64_t>(token) * 0x9E3779B97F4A7C15 + stream;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52;
}

// The least of the heaviest weights that add up to `top_p` of the whole. Each round halves those in doubt.
float least_in_top_p(const std::vector<float>& weights, double top_p) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  // Weights under this add up to less than what top-p leaves out.
  const double floor = std::min((1 - top_p) * total / static_cast<double>(weights.size()), 1.0);
  std::vector<float> heavy;
  std::ranges::copy_if(weights, std::back_inserter(heavy), [&](float weight) { return weight >= floor; });

  double missing = top_p * total;
  auto begin = heavy.begin(), end = heavy.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, std::greater{});
    if (const double sum = std::accumulate(begin, middle, 0.0); sum >= missing) {
      end = middle;
    } else {
      begin = middle, missing -= sum;
    }
  }
  return *begin;
}

}  // namespace

double waiting_time(uint64_t stream, int64_t token) { return -std::log(chance_of(stream, token)); }

int64_t winner_of(const Race& race) {
  const float peak = *std::max_element(race.logits, race.logits + race.count);
  const auto temperature = static_cast<float>(race.temperature);
  std::vector<float> weights(race.count);  // the best token's is 1
  for (int64_t i = 0; i < race.count; ++i) weights[i] = std::exp((race.logits[i] - peak) / temperature);
  const double least = std::max<double>(race.min_p, race.top_p < 1 ? least_in_top_p(weights, race.top_p) : 0);

  int64_t winner = race.tokens[0];
  double fastest = 0;
  for (int64_t i = 0; i < race.count; ++i) {
    // A wait is at least 1 - chance, which rules out most tokens without a logarithm.
    if (weights[i] < least || weights[i] <= fastest * (1 - chance_of(race.stream, race.tokens[i]))) continue;
    const double speed = weights[i] / waiting_time(race.stream, race.tokens[i]);
    if (speed > fastest) fastest = speed, winner = race.tokens[i];
  }
  return winner;
}

}  // namespace spillway::cpu
