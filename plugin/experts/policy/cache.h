// Which expert is in which slot, and which to swap: one cache for all layers, by decayed counts of use.
#pragma once

#include "experts/policy/profile.h"

namespace spillway::offload {

class ExpertCache {
 public:
  static constexpr int kAbsent = -1;

  // Entries number the experts of all layers in order. Slots count within a size class.
  struct Swap {
    int incoming, outgoing, slot;  // nothing goes out of a slot that was vacant
  };
  struct Move {
    int entry, from, to;  // `to` is kAbsent for an expert that leaves
  };

  // Starts full: with the first of `ranking`, then with the same share of every layer's experts.
  ExpertCache(std::span<const LayerSize> layers, const Plan& plan, std::span<const ExpertId> ranking = {});

  int entry(int layer, int expert) const { return layers_[layer].first_entry + expert; }
  int layer_of(int entry) const { return entries_[entry].layer; }
  int expert_of(int entry) const { return entry - layers_[layer_of(entry)].first_entry; }
  int size() const { return static_cast<int>(entries_.size()); }
  int slot(int entry) const { return entries_[entry].slot; }
  bool has_or_awaits(int entry) const { return slot(entry) != kAbsent || entries_[entry].arriving; }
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

  // Fills vacant slots, and if `adaptive`, evicts experts for candidates that are clearly more used. Until
  // the swap is finished or cancelled, its slot belongs to neither expert. Swaps share a link of this rate,
  // in bytes a second, with the misses, so only a few milliseconds' worth are open at a time.
  std::vector<Swap> begin_swaps(double link_rate, bool adaptive = true);
  void finish_swap(const Swap& swap);
  void cancel_swap(const Swap& swap);

  // Gives a class so many slots. New ones are vacant. If some go, no swap may be open: the least used experts
  // leave, and those in the last slots move to theirs. The moves are to be made in order.
  std::vector<Move> resize(int size_class, int slots);
  int slots(int size_class) const { return static_cast<int>(classes_[size_class].occupants.size()); }

  // The same at once, for an absent expert that is passing through the device anyway. The victim is of the
  // same layer, as the other layers have yet to count this prompt.
  std::optional<Swap> swap_within_layer(int entry);

 private:
  struct Entry {
    int layer;
    int slot = kAbsent;
    bool candidate = false, arriving = false;
    bool displaced = false;  // it left because the cache shrank
    float count = 0;         // in units that grow with time, which spares decaying every entry at every step
  };
  struct Layer {
    int first_entry, experts, size_class;
    int spare;  // how many more slots it may hold
  };
  struct Class {
    int64_t slot_bytes;
    std::vector<int> occupants;  // by slot: an entry, or kAbsent if it is vacant or being filled
    std::vector<int> vacant;
  };

  Class& class_of(int entry) { return classes_[layers_[layer_of(entry)].size_class]; }
  void vacate(int entry);
  Swap open_swap(int incoming, int outgoing, int slot);
  void fill_vacancies(int64_t most_bytes, bool adaptive, std::vector<Swap>& swaps);
  void replace_least_used(int64_t most_bytes, std::vector<Swap>& swaps);
  int least_used_in_class(int size_class) const;
  int least_used_in_layer(int layer) const;
  std::optional<Swap> evict_for(int incoming, int victim);

  std::vector<Entry> entries_;
  std::vector<Layer> layers_;
  std::vector<int> candidates_;
  std::vector<Class> classes_;
  int64_t open_bytes_ = 0;  // of swaps
  float unit_ = 1;
};

}  // namespace spillway::offload
