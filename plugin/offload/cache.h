// Which expert is in which slot, and which to swap: one cache for all layers, by decayed counts of use.
#pragma once

#include "offload/plan.h"

namespace spillway::offload {

class ExpertCache {
 public:
  static constexpr int kAbsent = -1;

  // Entries number the experts of all layers in order. Slots count within a size class.
  struct Swap {
    int incoming, outgoing, slot;
  };

  // Starts full, with the same share of every layer's experts.
  ExpertCache(std::span<const LayerSize> layers, const Plan& plan);

  int entry(int layer, int expert) const { return first_entry_[layer] + expert; }
  int layer_of(int entry) const { return entries_[entry].layer; }
  int expert_of(int entry) const { return entry - first_entry_[layer_of(entry)]; }
  int size() const { return static_cast<int>(entries_.size()); }
  int slot(int entry) const { return entries_[entry].slot; }
  float score(int entry) const { return entries_[entry].count / unit_; }

  // Counts one route of a decode step. An absent expert becomes a candidate for the next `begin_swaps`.
  void use(int entry);
  // Counts `routes` of a prompt of `rows`, which weighs at most as much as the cache remembers.
  void use_in_prompt(int entry, int routes, int rows);
  // Ages every count.
  void advance(int tokens);

  // Evicts up to `most` experts for candidates that are clearly more used. Until `finish_swap` the slot
  // belongs to neither expert.
  std::vector<Swap> begin_swaps(int most);
  void finish_swap(const Swap& swap);

 private:
  struct Entry {
    int layer, size_class;
    int slot = kAbsent;
    bool candidate = false, arriving = false;
    float count = 0;  // in units that grow with time, which spares decaying every entry at every step
  };

  std::vector<Entry> entries_;
  std::vector<int> first_entry_, candidates_;
  std::vector<std::vector<int>> occupants_;  // for each class and slot: an entry, or kAbsent during a swap
  float unit_ = 1;
};

}  // namespace spillway::offload
