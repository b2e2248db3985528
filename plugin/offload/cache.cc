#include "offload/cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace spillway::offload {
namespace {

constexpr int kHalfLife = 64;  // in tokens
// By how many uses a candidate must lead. A swap moves a whole expert, so it has to save more than one miss.
constexpr float kMargin = 2;

}  // namespace

ExpertCache::ExpertCache(std::span<const LayerSize> layers, const Plan& plan)
    : occupants_(plan.classes.size()) {
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    first_entry_.push_back(size());
    entries_.insert(entries_.end(), layers[layer].experts, {layer, plan.class_of_layer[layer]});
  }
  std::vector<int> order(size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int at) { return double(expert_of(at)) / layers[layer_of(at)].experts; });
  for (int at : order) {
    std::vector<int>& occupants = occupants_[entries_[at].size_class];
    if (std::ssize(occupants) == plan.classes[entries_[at].size_class].slots) continue;
    entries_[at].slot = static_cast<int>(occupants.size());
    occupants.push_back(at);
  }
}

void ExpertCache::use(int entry) {
  Entry& used = entries_[entry];
  used.count += unit_;
  if (used.slot != kAbsent || used.candidate || used.arriving) return;
  used.candidate = true;
  candidates_.push_back(entry);
}

void ExpertCache::use_in_prompt(int entry, int routes, int rows) {
  entries_[entry].count += unit_ * float(routes) * float(std::min(rows, kHalfLife)) / float(rows);
}

void ExpertCache::advance(int tokens) {
  unit_ *= std::exp2(float(std::min(tokens, kHalfLife)) / kHalfLife);
  if (unit_ < 0x1p32f) return;
  for (Entry& each : entries_) each.count = each.count < 1 ? 0 : each.count / unit_;  // no subnormals
  unit_ = 1;
}

std::vector<ExpertCache::Swap> ExpertCache::begin_swaps(int most) {
  const auto count_of = [&](int at) { return at == kAbsent ? INFINITY : entries_[at].count; };
  std::ranges::sort(candidates_, std::greater{}, count_of);
  std::vector<bool> settled(occupants_.size());
  std::vector<Swap> swaps;
  for (int incoming : candidates_) {
    Entry& candidate = entries_[incoming];
    candidate.candidate = false;
    std::vector<int>& occupants = occupants_[candidate.size_class];
    if (std::ssize(swaps) >= most || settled[candidate.size_class] || occupants.empty()) continue;
    const auto victim = std::ranges::min_element(occupants, {}, count_of);
    if (candidate.count <= count_of(*victim) + kMargin * unit_) {
      settled[candidate.size_class] = true;
      continue;
    }
    swaps.push_back({incoming, *victim, entries_[*victim].slot});
    candidate.arriving = true;
    entries_[*victim].slot = kAbsent;
    *victim = kAbsent;
  }
  candidates_.clear();
  return swaps;
}

void ExpertCache::finish_swap(const Swap& swap) {
  Entry& arrived = entries_[swap.incoming];
  arrived.arriving = false;
  arrived.slot = swap.slot;
  occupants_[arrived.size_class][swap.slot] = swap.incoming;
}

}  // namespace spillway::offload
