// Which expert is in which slot, and which to swap: one cache for all layers, by decayed counts of use.
#pragma once

#include "experts/policy/profile.h"

namespace spillway::offload {

class ExpertCache {
 public:
  static constexpr int kAbsent = -1;

  // Entries number the experts of all layers in order. Slots count within a size class.
  struct Swap {
    int incoming, outgoing, slot;
  };

  // Starts full: with the first of `ranking`, then with the same share of every layer's experts.
  ExpertCache(std::span<const LayerSize> layers, const Plan& plan, std::span<const ExpertId> ranking = {});

  int entry(int layer, int expert) const { return layers_[layer].first_entry + expert; }
  int layer_of(int entry) const { return entries_[entry].layer; }
  int expert_of(int entry) const { return entry - layers_[layer_of(entry)].first_entry; }
  int size() const { return static_cast<int>(entries_.size()); }
  int slot(int entry) const { return entries_[entry].slot; }
  float score(int entry) const { return entries_[entry].count / unit_; }

  // Counts one route of a decode step. An absent expert becomes a candidate for the next `begin_swaps`.
  void use(int entry);
  // Counts `routes` of a prompt of `rows`, which weighs at most as much as the cache remembers.
  void use_in_prompt(int entry, int routes, int rows);
  // These age every count by as much as the uses of a step, or of a prompt, weigh.
  void advance(int tokens);
  void advance_by_prompt(int rows);
  // Ages them much further, so that what comes next soon outweighs the past.
  void begin_turn();

  // Evicts experts for candidates that are clearly more used. Until `finish_swap` the slot belongs to neither
  // expert. Only so many swaps are open at a time.
  std::vector<Swap> begin_swaps();
  void finish_swap(const Swap& swap);

  // The same at once, for an absent expert that is passing through the device anyway. The victim is of the
  // same layer, as the other layers have yet to count this prompt.
  std::optional<Swap> swap_within_layer(int entry);

 private:
  struct Entry {
    int layer;
    int slot = kAbsent;
    bool candidate = false, arriving = false;
    float count = 0;  // in units that grow with time, which spares decaying every entry at every step
  };
  struct Layer {
    int first_entry, experts, size_class;
    int spare;  // how many more slots it may hold
  };

  int least_used_in_class(int size_class) const;
  int least_used_in_layer(int layer) const;
  std::optional<Swap> evict_for(int incoming, int victim);

  std::vector<Entry> entries_;
  std::vector<Layer> layers_;
  std::vector<int> candidates_;
  std::vector<std::vector<int>> occupants_;  // for each class and slot: an entry, or kAbsent during a swap
  int open_swaps_ = 0;
  float unit_ = 1;
};

}  // namespace spillway::offload
