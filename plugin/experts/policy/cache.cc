#include "experts/policy/cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace spillway::offload {
namespace {

constexpr int kHalfLife = 64;  // in tokens
// By how many uses a candidate must lead. A swap moves a whole expert, so it has to save more than one miss.
constexpr float kMargin = 2;
// Swaps share the link with misses, so a change of topic is followed over several steps.
constexpr int kMostOpenSwaps = 32;
// The count with which a profile's first expert starts. The last starts with none.
constexpr float kHeadStart = 8;

}  // namespace

ExpertCache::ExpertCache(std::span<const LayerSize> layers, const Plan& plan,
                         std::span<const ExpertId> ranking)
    : occupants_(plan.classes.size()) {
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    layers_.push_back(
        {size(), layers[layer].experts, plan.layers[layer].size_class, plan.layers[layer].most_slots});
    entries_.insert(entries_.end(), layers[layer].experts, {layer});
  }
  for (size_t rank = 0; rank < ranking.size(); ++rank) {
    entries_[entry(ranking[rank].layer, ranking[rank].expert)].count =
        kHeadStart * (1 - float(rank) / float(ranking.size()));
  }
  std::vector<int> order(size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int at) {
    return std::pair(-entries_[at].count, double(expert_of(at)) / layers[layer_of(at)].experts);
  });
  for (int at : order) {
    Layer& layer = layers_[layer_of(at)];
    std::vector<int>& occupants = occupants_[layer.size_class];
    if (layer.spare == 0 || std::ssize(occupants) == plan.classes[layer.size_class].slots) continue;
    --layer.spare;
    entries_[at].slot = static_cast<int>(occupants.size());
    occupants.push_back(at);
  }
}

void ExpertCache::use(int entry) {
  Entry& used = entries_[entry];
  used.count += unit_;
  if (used.slot != kAbsent || used.candidate) return;
  used.candidate = true;
  candidates_.push_back(entry);
}

void ExpertCache::use_in_prompt(int entry, int routes, int rows) {
  entries_[entry].count += unit_ * float(routes) * float(std::min(rows, kHalfLife)) / float(rows);
}

void ExpertCache::advance(int tokens) {
  constexpr int kForgetting = 32 * kHalfLife;  // after which nothing is left, and the unit would overflow
  unit_ *= std::exp2(float(std::min(tokens, kForgetting)) / kHalfLife);
  if (unit_ < 0x1p32f) return;
  for (Entry& each : entries_) each.count = each.count < 1 ? 0 : each.count / unit_;  // no subnormals
  unit_ = 1;
}

void ExpertCache::advance_by_prompt(int rows) { advance(std::min(rows, kHalfLife)); }

void ExpertCache::begin_turn() { advance(3 * kHalfLife); }

int ExpertCache::least_used_in_class(int size_class) const {
  int least = kAbsent;
  for (int at : occupants_[size_class]) {
    if (at != kAbsent && (least == kAbsent || entries_[at].count < entries_[least].count)) least = at;
  }
  return least;
}

int ExpertCache::least_used_in_layer(int layer) const {
  int least = kAbsent;
  for (int at = entry(layer, 0); at < entry(layer, layers_[layer].experts); ++at) {
    if (slot(at) != kAbsent && (least == kAbsent || entries_[at].count < entries_[least].count)) least = at;
  }
  return least;
}

std::optional<ExpertCache::Swap> ExpertCache::evict_for(int incoming, int victim) {
  if (victim == kAbsent || entries_[incoming].count <= entries_[victim].count + kMargin * unit_)
    return std::nullopt;
  const Swap swap{incoming, victim, slot(victim)};
  entries_[incoming].arriving = true;
  entries_[victim].slot = occupants_[layers_[layer_of(victim)].size_class][swap.slot] = kAbsent;
  ++layers_[layer_of(victim)].spare, --layers_[layer_of(incoming)].spare, ++open_swaps_;
  return swap;
}

std::vector<ExpertCache::Swap> ExpertCache::begin_swaps() {
  std::ranges::sort(candidates_, std::greater{}, [&](int at) { return entries_[at].count; });
  std::vector<bool> settled(occupants_.size());  // a better candidate found no victim in the class
  std::vector<Swap> swaps;
  for (int incoming : candidates_) {
    Entry& candidate = entries_[incoming];
    const Layer& layer = layers_[candidate.layer];
    candidate.candidate = false;
    if (open_swaps_ >= kMostOpenSwaps || settled[layer.size_class] || candidate.arriving ||
        candidate.slot != kAbsent)
      continue;
    const bool full = layer.spare == 0;
    if (const auto swap = evict_for(
            incoming, full ? least_used_in_layer(candidate.layer) : least_used_in_class(layer.size_class))) {
      swaps.push_back(*swap);
    } else if (!full) {
      settled[layer.size_class] = true;
    }
  }
  candidates_.clear();
  return swaps;
}

void ExpertCache::finish_swap(const Swap& swap) {
  Entry& arrived = entries_[swap.incoming];
  arrived.arriving = false;
  arrived.slot = swap.slot;
  occupants_[layers_[arrived.layer].size_class][swap.slot] = swap.incoming;
  --open_swaps_;
}

std::optional<ExpertCache::Swap> ExpertCache::swap_within_layer(int entry) {
  if (entries_[entry].arriving) return std::nullopt;
  const auto swap = evict_for(entry, least_used_in_layer(layer_of(entry)));
  if (swap) finish_swap(*swap);
  return swap;
}

}  // namespace spillway::offload
