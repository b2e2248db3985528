#include "experts/policy/host_cache.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

namespace spillway::offload {
namespace {

constexpr int64_t kLeastPieceBytes = 64 << 10;  // that one thread reads
constexpr int kMostLent = 128;                  // slots of a pool
constexpr int64_t kMovedBytes = 8 << 20;        // in a review, which holds up the next run
constexpr float kMargin = 2;                    // uses by which an expert must lead to be moved
constexpr int kQuietReviews = 8;                // of which one is made though nothing was read

// What losing an expert from RAM would cost. One that is on its way to the device is still needed.
float worth(int entry, const ExpertCache& device) {
  return entry < 0 ? -2 : device.slot(entry) != ExpertCache::kAbsent ? -1 : device.score(entry);
}

}  // namespace

std::vector<HostCache::Pool> plan_pools(const Plan& plan, int64_t bytes) {
  std::vector<SizeClass> classes = plan.classes;
  for (SizeClass& sized : classes) sized.most_slots = sized.experts;
  classes = divide(classes, bytes);
  // Where memory is very short, one pool of the largest size serves all layers.
  const bool shared = std::ranges::any_of(
      classes, [&](const SizeClass& sized) { return sized.slots < std::min(2 * plan.top_k, sized.experts); });
  if (shared) classes = {{.slot_bytes = plan.largest_slot, .slots = int(bytes / plan.largest_slot)}};

  std::vector<HostCache::Pool> pools;
  for (const SizeClass& sized : classes)
    pools.push_back({sized.slot_bytes, {}, std::vector<HostCache::Slot>(sized.slots)});
  for (int layer = 0; layer < std::ssize(plan.layers); ++layer)
    pools[shared ? 0 : plan.layers[layer].size_class].layers.push_back(layer);
  return pools;
}

HostCache::HostCache(const HostStore& store) : store_(store) {
  for (int layer = 0; layer < store.layer_count(); ++layer) {
    first_entry_.push_back(static_cast<int>(entries_.size()));
    for (int expert = 0; expert < store.layer(layer).experts; ++expert) entries_.push_back({layer, expert});
  }
}

void HostCache::set_pools(std::vector<Pool> pools) {
  const std::lock_guard lock(mutex_);
  for (int index = 0; index < std::ssize(pools); ++index) {
    for (const Slot& slot : pools[index].slots) places_.push_back({slot, index});
  }
  size_t first = 0;
  for (int index = 0; index < std::ssize(pools); ++index) {
    PoolState& pool = pools_.emplace_back(pools[index].slot_bytes);
    pool.places = std::span(places_).subspan(first, pools[index].slots.size());
    first += pool.places.size();
    for (Place& place : pool.places) pool.ring.push_back(&place);

    int experts = 0, top_k = 0;
    for (const int layer : pools[index].layers) {
      experts = std::max(experts, store_.layer(layer).experts);
      top_k = std::max(top_k, store_.layer(layer).routing.top_k);
      for (int expert = 0; expert < store_.layer(layer).experts; ++expert) {
        pool.entries.push_back(first_entry_[layer] + expert);
        entries_[pool.entries.back()].pool = index;
      }
    }
    if (!store_.uses_reads()) continue;  // the mapping serves whatever has no slot
    const int slots = static_cast<int>(pool.places.size());
    pool.room = std::min(slots, std::clamp(slots / 4, top_k, experts));
    pool.ring_size = pool.room + std::min((slots - pool.room) / 8, kMostLent);
  }
}

int HostCache::room(int layer) const {
  const std::lock_guard lock(mutex_);
  return store_.uses_reads() ? pools_[entries_[first_entry_[layer]].pool].room : store_.layer(layer).experts;
}

HostCache::Hold HostCache::hold(Place& place, bool lent) {
  ++place.holds;
  pools_[place.pool].lent += lent;
  return {&place, [this, &place, lent](const Slot*) {
            const std::lock_guard lock(mutex_);
            --place.holds;
            pools_[place.pool].lent -= lent;
            released_.notify_all();
          }};
}

void HostCache::empty(Place& place) {
  expose(place, false);
  if (place.entry != kNone) entries_[std::exchange(place.entry, kNone)].place = nullptr;
  pools_[place.pool].stale = true;
}

// Empties the ring's first slot that nobody holds, and puts it last.
HostCache::Place* HostCache::recycle(PoolState& pool, bool only_empty) {
  const auto found = std::ranges::find(pool.ring, 0, &Place::holds);
  if (found == pool.ring.end() || (only_empty && (*found)->entry != kNone)) return nullptr;
  Place* const place = *found;
  pool.ring.erase(found);
  pool.ring.push_back(place);
  empty(*place);
  return place;
}

void HostCache::adopt(int entry, const Hold& filled) {
  const std::lock_guard lock(mutex_);
  if (entries_[entry].place) return;  // another thread has read it meanwhile
  Place& place = places_[static_cast<const Place*>(filled.get()) - places_.data()];
  place.entry = entry;
  entries_[entry].place = &place;
  pools_[place.pool].stale = true;
}

void HostCache::read(int layer, std::span<const std::pair<int, uint8_t*>> targets, Parallel& parallel) const {
  // Every thread gets a piece, and the same number of them.
  const int64_t bytes = store_.layout(layer).bytes;
  const int64_t each = parallel.threads() / std::gcd<int64_t>(parallel.threads(), std::ssize(targets));
  const int64_t piece = std::max(round_up(ceil_div(bytes, each), 4096), kLeastPieceBytes),
                pieces = ceil_div(bytes, piece);
  parallel.for_each_throwing(std::ssize(targets) * pieces, [&](int64_t i) {
    const auto [expert, to] = targets[i / pieces];
    const int64_t begin = i % pieces * piece;
    store_.read(layer, expert, begin, std::min(begin + piece, bytes), to + begin, nullptr);
  });
}

HostCache::Acquired HostCache::acquire(int layer, std::span<const int> experts, Parallel& parallel) {
  Acquired result{.holds = std::vector<Hold>(experts.size())};
  std::vector<std::pair<int, uint8_t*>> targets;
  std::vector<size_t> fresh;  // among `experts`
  if (std::unique_lock lock(mutex_); !pools_.empty()) {
    // Those that are there come first, so that no read takes their slots.
    for (size_t i = 0; i < experts.size(); ++i) {
      if (Place* place = entries_[first_entry_[layer] + experts[i]].place) result.holds[i] = hold(*place);
    }
    PoolState& pool = pools_[entries_[first_entry_[layer]].pool];
    for (size_t i = 0; i < experts.size(); ++i) {
      if (result.holds[i]) continue;
      Place* place = nullptr;
      released_.wait(lock,
                     [&] { return (place = recycle(pool, !store_.uses_reads())) || !store_.uses_reads(); });
      if (!place) continue;
      result.holds[i] = hold(*place);
      targets.emplace_back(experts[i], place->bytes);
      fresh.push_back(i);
    }
  }
  if (!targets.empty()) read(layer, targets, parallel);
  for (const size_t i : fresh) adopt(first_entry_[layer] + experts[i], result.holds[i]);
  result.read_bytes = std::ssize(targets) * store_.layer(layer).expert_bytes();
  for (size_t i = 0; i < experts.size(); ++i) {
    result.weights.push_back(result.holds[i] ? store_.layout(layer).weights_in(result.holds[i]->bytes)
                                             : store_.weights_of(layer, experts[i]));
  }
  return result;
}

HostCache::Hold HostCache::find(int layer, int expert, Parallel* parallel) {
  const int entry = first_entry_[layer] + expert;
  Hold fresh;
  {
    const std::lock_guard lock(mutex_);
    if (Place* place = entries_[entry].place) return hold(*place);
    Place* const place = parallel && !pools_.empty() ? recycle(pools_[entries_[entry].pool], true) : nullptr;
    if (!place) return nullptr;
    fresh = hold(*place);
  }
  read(layer, std::array{std::pair(expert, fresh->bytes)}, *parallel);
  adopt(entry, fresh);
  return fresh;
}

HostCache::Hold HostCache::hold_exposed(int entry) {
  const std::lock_guard lock(mutex_);
  Place* const place = entries_[entry].place;
  if (!place || !place->is_exposed) return nullptr;
  const PoolState& pool = pools_[place->pool];
  return pool.lent < std::ssize(pool.places) - pool.ring_size ? hold(*place, true) : nullptr;
}

HostCache::Hold HostCache::take_slot_for(int entry) {
  const std::lock_guard lock(mutex_);
  if (!store_.uses_reads()) return nullptr;
  PoolState& pool = pools_[entries_[entry].pool];
  if (Place* const copy = entries_[entry].place) {  // it was spare, and is now the last to be overwritten
    if (std::erase(pool.ring, copy) > 0) pool.ring.push_back(copy);
    pool.stale = true;
    return nullptr;
  }
  if (std::ssize(pool.ring) <= pool.room || pool.lent >= std::ssize(pool.places) - pool.ring_size)
    return nullptr;
  Place* const place = recycle(pool, false);
  if (!place) return nullptr;
  pool.ring.pop_back();  // until a review finds it released
  return hold(*place, true);
}

const HostCache::Slot* HostCache::exposed(int entry) const {
  const std::lock_guard lock(mutex_);
  const Place* const place = entries_[entry].place;
  return place && place->is_exposed ? place : nullptr;
}

void HostCache::expose(Place& place, bool exposed) {
  if (std::exchange(place.is_exposed, exposed) != exposed) changed_.push_back(place.entry);
}

// An expert in a pageable slot changes places with the least used pinned one. One in the mapping replaces it.
void HostCache::pin_most_used(PoolState& pool, const ExpertCache& device, Parallel& parallel) {
  for (int64_t moved = 0; moved < kMovedBytes; moved += pool.slot_bytes) {
    Place* coldest = nullptr;
    for (Place& place : pool.places) {
      if (!place.on_device || place.holds > 0) continue;
      if (!coldest || worth(place.entry, device) < worth(coldest->entry, device)) coldest = &place;
    }
    if (!coldest) return;
    int hottest = kNone;
    float best = std::max(worth(coldest->entry, device), 0.f) + kMargin;
    for (const int entry : pool.entries) {
      const Place* const place = entries_[entry].place;
      const bool is_pageable = place ? !place->on_device && place->holds == 0 : !store_.uses_reads();
      if (is_pageable && worth(entry, device) > best) hottest = entry, best = worth(entry, device);
    }
    if (hottest == kNone) return;

    const int displaced = coldest->entry;
    empty(*coldest);
    if (Place* const other = entries_[hottest].place) {
      parallel.for_each_piece(pool.slot_bytes, [&](int64_t begin, int64_t end) {
        std::swap_ranges(other->bytes + begin, other->bytes + end, coldest->bytes + begin);
      });
      if ((other->entry = displaced) != kNone) entries_[displaced].place = other;
    } else {
      read(entries_[hottest].layer, std::array{std::pair(entries_[hottest].expert, coldest->bytes)},
           parallel);
    }
    coldest->entry = hottest;
    entries_[hottest].place = coldest;
  }
}

// The ring takes every slot whose loss costs nothing, and the least used others up to its size.
void HostCache::renew_ring(PoolState& pool, const ExpertCache& device) {
  std::vector<std::pair<float, Place*>> order;
  int worthless = 0;
  for (Place& place : pool.places) {
    if (place.holds > 0) continue;
    order.emplace_back(worth(place.entry, device), &place);
    worthless += order.back().first < 0 && (place.entry == kNone || store_.uses_reads());
  }
  const auto end = order.begin() + std::min<int64_t>(std::max(worthless, pool.ring_size), std::ssize(order));
  std::partial_sort(order.begin(), end, order.end());

  // A slot of the ring that is held now, by a request past its deadline, stays in it.
  std::erase_if(pool.ring, [](const Place* place) { return place->holds == 0; });
  for (auto at = std::make_reverse_iterator(end); at != order.rend(); ++at) {
    expose(*at->second, false);
    pool.ring.push_front(at->second);
  }
  for (auto at = end; at != order.end(); ++at) expose(*at->second, at->second->on_device != nullptr);
}

std::vector<int> HostCache::review(const ExpertCache& device, Parallel& parallel) {
  const std::lock_guard lock(mutex_);
  const bool is_due = ++reviews_ % kQuietReviews == 0;
  for (PoolState& pool : pools_) {
    if (!pool.stale && !is_due) continue;
    pin_most_used(pool, device, parallel);
    renew_ring(pool, device);
    pool.stale = false;
  }
  return std::exchange(changed_, {});
}

}  // namespace spillway::offload
