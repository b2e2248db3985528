// Experts in slots of RAM, between the device's cache and the file. It keeps the most used of those that the
// device lacks. Safe from several threads.
//
// A pinned slot may be *exposed*: the device's table names it, so it must not change until the next `review`.
// Reads during a run therefore go to a ring of the least used slots, none of which is exposed.
#pragma once

#include <condition_variable>
#include <deque>

#include "experts/policy/cache.h"
#include "experts/policy/host_store.h"

namespace spillway::offload {

class HostCache {
 public:
  struct Slot {
    uint8_t* bytes;
    const uint8_t* on_device = nullptr;  // if it is pinned
  };
  // Slots of one size, and the layers that share them.
  struct Pool {
    int64_t slot_bytes;
    std::vector<int> layers;
    std::vector<Slot> slots;
  };
  // Its slot does not change while it lasts. It must go before the cache does.
  using Hold = std::shared_ptr<const Slot>;

  explicit HostCache(const HostStore& store);

  // Once, between runs. If the store uses reads, every layer needs a pool that holds one row's experts.
  void set_pools(std::vector<Pool> pools);
  // The most experts of this layer that one `acquire` may ask for.
  int room(int layer) const;

  struct Acquired {
    std::vector<ExpertWeights> weights;
    std::vector<Hold> holds;  // null for an expert that is in the mapping
    int64_t read_bytes = 0;
  };
  // Brings distinct experts into memory, with all their reads in parallel. One thread at a time.
  Acquired acquire(int layer, std::span<const int> experts, Parallel& parallel);
  // Null unless the expert has a slot, or with `parallel`, can be read into an empty one. For a short time.
  Hold find(int layer, int expert, Parallel* parallel);

  // These two may be held across runs, and give null where too few slots would be left for reads.
  Hold hold_exposed(int entry);
  // A slot for an expert that the device is about to lose. Once it is filled, `adopt` makes it the expert's.
  Hold take_slot_for(int entry);
  void adopt(int entry, const Hold& filled);

  // Null unless the expert is exposed.
  const Slot* exposed(int entry) const;

  // Between runs: renews the rings, moves a few much used experts to pinned slots, and returns the entries
  // that have become exposed or ceased to be.
  std::vector<int> review(const ExpertCache& device, Parallel& parallel);

 private:
  static constexpr int kNone = -1;

  struct Place : Slot {
    int pool;
    int entry = kNone, holds = 0;
    bool is_exposed = false;
  };
  struct PoolState {
    int64_t slot_bytes;
    std::vector<int> entries;  // of its layers
    std::span<Place> places;
    std::deque<Place*> ring;  // the next to be overwritten first
    int room = 0, ring_size = 0;
    int lent = 0;       // holds that may last across runs
    bool stale = true;  // its experts have changed since the last review
  };
  struct Entry {
    int layer, expert;
    int pool = kNone;
    Place* place = nullptr;
  };

  Hold hold(Place& place, bool lent = false);
  Place* recycle(PoolState& pool, bool only_empty);
  void empty(Place& place);
  void read(int layer, std::span<const std::pair<int, uint8_t*>> targets, Parallel& parallel) const;
  void pin_most_used(PoolState& pool, const ExpertCache& device, Parallel& parallel);
  void renew_ring(PoolState& pool, const ExpertCache& device);
  void expose(Place& place, bool exposed);

  const HostStore& store_;
  std::vector<int> first_entry_;  // by layer

  mutable std::mutex mutex_;  // guards what follows, but not the slots' bytes
  std::condition_variable released_;
  std::vector<Entry> entries_;
  std::vector<Place> places_;
  std::vector<PoolState> pools_;
  std::vector<int> changed_;
  int reviews_ = 0;
};

// Divides `bytes` into pools whose slots have no memory yet.
std::vector<HostCache::Pool> plan_pools(const Plan& plan, int64_t bytes);

}  // namespace spillway::offload
