#include "experts/policy/cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace spillway::offload {
namespace {

constexpr int kHalfLife = 64;  // in tokens
// By how many uses a candidate must lead. A swap moves a whole expert, so it has to save more than one miss.
constexpr float kMargin = 2;
// Of the link's time, for swaps that are open. A change of topic is thus followed over several steps.
constexpr double kSwapSeconds = 2e-3;
// The count with which a profile's first expert starts. The last starts with none.
constexpr float kHeadStart = 8;

}  // namespace

ExpertCache::ExpertCache(std::span<const LayerSize> layers, const Plan& plan,
                         std::span<const ExpertId> ranking) {
  for (const SizeClass& sized : plan.classes) classes_.push_back({sized.slot_bytes});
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
    std::vector<int>& occupants = class_of(at).occupants;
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
  for (int at : classes_[size_class].occupants) {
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

void ExpertCache::vacate(int entry) {
  class_of(entry).occupants[std::exchange(entries_[entry].slot, kAbsent)] = kAbsent;
  ++layers_[layer_of(entry)].spare;
}

ExpertCache::Swap ExpertCache::open_swap(int incoming, int outgoing, int slot) {
  entries_[incoming].arriving = true;
  --layers_[layer_of(incoming)].spare;
  open_bytes_ += class_of(incoming).slot_bytes;
  return {incoming, outgoing, slot};
}

std::optional<ExpertCache::Swap> ExpertCache::evict_for(int incoming, int victim) {
  if (victim == kAbsent || entries_[incoming].count <= entries_[victim].count + kMargin * unit_)
    return std::nullopt;
  const Swap swap = open_swap(incoming, victim, slot(victim));
  vacate(victim);
  return swap;
}

// A static cache takes back what it had.
void ExpertCache::fill_vacancies(int64_t most_bytes, bool adaptive, std::vector<Swap>& swaps) {
  if (std::ranges::all_of(classes_, [](const Class& each) { return each.vacant.empty(); })) return;
  std::vector<int> absent;  // a heap, with the most used on top
  for (int at = 0; at < size(); ++at) {
    const bool wanted = !has_or_awaits(at) && (adaptive || entries_[at].displaced);
    if (wanted && !class_of(at).vacant.empty()) absent.push_back(at);
  }
  const auto count = [&](int at) { return entries_[at].count; };
  for (std::ranges::make_heap(absent, {}, count); !absent.empty() && open_bytes_ < most_bytes;) {
    std::ranges::pop_heap(absent, {}, count);
    const int incoming = absent.back();
    absent.pop_back();
    std::vector<int>& vacant = class_of(incoming).vacant;
    if (vacant.empty() || layers_[layer_of(incoming)].spare == 0) continue;
    swaps.push_back(open_swap(incoming, kAbsent, vacant.back()));
    vacant.pop_back();
  }
}

void ExpertCache::replace_least_used(int64_t most_bytes, std::vector<Swap>& swaps) {
  std::ranges::sort(candidates_, std::greater{}, [&](int at) { return entries_[at].count; });
  std::vector<bool> settled(classes_.size());  // a better candidate found no victim in the class
  for (int incoming : candidates_) {
    const Layer& layer = layers_[layer_of(incoming)];
    if (open_bytes_ >= most_bytes || settled[layer.size_class] || has_or_awaits(incoming)) continue;
    const bool full = layer.spare == 0;
    const int victim = full ? least_used_in_layer(layer_of(incoming)) : least_used_in_class(layer.size_class);
    if (const auto swap = evict_for(incoming, victim)) {
      swaps.push_back(*swap);
    } else if (!full) {
      settled[layer.size_class] = true;
    }
  }
}

std::vector<ExpertCache::Swap> ExpertCache::begin_swaps(double link_rate, bool adaptive) {
  const int64_t most_bytes = std::max<int64_t>(static_cast<int64_t>(link_rate * kSwapSeconds), 1);
  std::vector<Swap> swaps;
  fill_vacancies(most_bytes, adaptive, swaps);
  if (adaptive) replace_least_used(most_bytes, swaps);
  for (int at : candidates_) entries_[at].candidate = false;
  candidates_.clear();
  return swaps;
}

void ExpertCache::finish_swap(const Swap& swap) {
  Entry& arrived = entries_[swap.incoming];
  arrived.arriving = arrived.displaced = false;
  arrived.slot = swap.slot;
  class_of(swap.incoming).occupants[swap.slot] = swap.incoming;
  open_bytes_ -= class_of(swap.incoming).slot_bytes;
}

void ExpertCache::cancel_swap(const Swap& swap) {
  entries_[swap.incoming].arriving = false;
  ++layers_[layer_of(swap.incoming)].spare;
  class_of(swap.incoming).vacant.push_back(swap.slot);
  open_bytes_ -= class_of(swap.incoming).slot_bytes;
}

std::vector<ExpertCache::Move> ExpertCache::resize(int size_class, int slots) {
  auto& [slot_bytes, occupants, vacant] = classes_[size_class];
  std::vector<Move> moves;
  if (slots < std::ssize(occupants)) {
    std::vector<int> held = occupants;  // the most used first
    std::erase(held, kAbsent);
    std::ranges::stable_sort(held, std::greater{}, [&](int at) { return entries_[at].count; });
    for (; std::ssize(held) > slots; held.pop_back()) {
      moves.push_back({held.back(), slot(held.back()), kAbsent});
      vacant.push_back(slot(held.back()));
      entries_[held.back()].displaced = true;
      vacate(held.back());
    }
    std::erase_if(vacant, [&](int at) { return at >= slots; });
    for (const int at : held) {
      if (slot(at) < slots) continue;
      moves.push_back({at, slot(at), vacant.back()});
      occupants[entries_[at].slot = vacant.back()] = at;
      vacant.pop_back();
    }
  }
  for (int added = static_cast<int>(occupants.size()); added < slots; ++added) vacant.push_back(added);
  occupants.resize(slots, kAbsent);
  return moves;
}

std::optional<ExpertCache::Swap> ExpertCache::swap_within_layer(int entry) {
  if (entries_[entry].arriving) return std::nullopt;
  const auto swap = evict_for(entry, least_used_in_layer(layer_of(entry)));
  if (swap) finish_swap(*swap);
  return swap;
}

}  // namespace spillway::offload
