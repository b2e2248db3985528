#include "experts/engine/promoter.h"

#include <utility>

#include "cuda/runtime/memory.h"

namespace spillway::offload {
namespace {

cuda::Owned<uint8_t> allocate_table(const OffloadParts& parts, int64_t entry_bytes) {
  return cuda::allocate_within(parts.session.budget, parts.cache.size() * entry_bytes, "the experts' table");
}

}  // namespace

Promoter::Promoter(const OffloadParts& parts)
    : parts_(parts),
      slot_table_(allocate_table(parts, sizeof(int))),
      address_table_(allocate_table(parts, sizeof(cuda::HostAddresses))) {
  for (int entry = 0; entry < parts.cache.size(); ++entry) changed_.insert(entry);
  for (cuda::PlacedLayer& placed : parts.layers)
    placed.slot_of_expert = reinterpret_cast<int*>(slot_table_.get()) + parts.cache.entry(placed.index, 0);
}

const cuda::HostAddresses* Promoter::host_addresses(int layer) const {
  return reinterpret_cast<cuda::HostAddresses*>(address_table_.get()) + parts_.cache.entry(layer, 0);
}

uint8_t* Promoter::address_of(int entry, int slot) const {
  const cuda::PlacedLayer& placed = parts_.layers[parts_.cache.layer_of(entry)];
  return placed.slots + slot * placed.layout.bytes;
}

void Promoter::begin_run() {
  if (parts_.tier.upgrade()) {
    for (int entry = 0; entry < parts_.cache.size(); ++entry) changed_.insert(entry);
  }
  finish_swaps();
  for (const int entry : parts_.tier.cache().review(parts_.cache, parts_.pool)) changed_.insert(entry);
}

void Promoter::tell_device(cuda::Controls controls, cuda::Stream stream) {
  const ExpertCache& cache = parts_.cache;
  std::vector<cuda::Residence> changes;
  for (const int entry : changed_) {
    if (cache.slot(entry) != ExpertCache::kAbsent) {
      changes.push_back({entry, cache.slot(entry)});
    } else if (const auto on_host =
                   parts_.tier.locate(entry, cache.layer_of(entry), cache.expert_of(entry))) {
      changes.push_back({entry, cuda::kReachable, *on_host});
    } else {
      changes.push_back({entry, cuda::kUnreachable});
    }
  }
  const cuda::ResidencyTable table{reinterpret_cast<int*>(slot_table_.get()),
                                   reinterpret_cast<cuda::HostAddresses*>(address_table_.get())};
  cuda::prepare_run(table, changes, parts_.layers[0].device_journal, controls, stream);
  changed_.clear();
}

Promoter::Saved Promoter::save(int entry, int slot, cuda::Stream stream) {
  if (entry == ExpertCache::kAbsent) return {};
  Saved saved{entry, parts_.tier.cache().take_slot_for(entry)};
  const int64_t bytes = parts_.layers[parts_.cache.layer_of(entry)].layout.bytes;
  if (saved.slot) cuda::copy(saved.slot->bytes, address_of(entry, slot), bytes, stream);
  return saved;
}

void Promoter::adopt(const Saved& saved) {
  if (saved.slot) parts_.tier.cache().adopt(saved.entry, saved.slot);
}

void Promoter::start_swaps() {
  const cuda::Stream stream = parts_.uploader.stream();
  for (const ExpertCache::Swap& swap : std::exchange(chosen_, {})) {
    Promotion promotion{swap};
    try {
      promotion.victim = save(swap.outgoing, swap.slot, stream);
      promotion.source = parts_.tier.upload_in_background(swap.incoming, parts_.cache.layer_of(swap.incoming),
                                                          parts_.cache.expert_of(swap.incoming),
                                                          address_of(swap.incoming, swap.slot));
      parts_.uploader.flush();
      promotion.copied.record(stream);
      copying_.push_back(std::move(promotion));
    } catch (const Error&) {  // a step that needs this expert will meet the failure, and report it
      parts_.uploader.drain();
      parts_.cache.cancel_swap(swap);
    }
  }
}

void Promoter::finish_swaps() {
  for (; !copying_.empty() && copying_.front().copied.done(); copying_.pop_front()) {
    const Promotion& promotion = copying_.front();
    parts_.cache.finish_swap(promotion.swap);
    adopt(promotion.victim);
    changed_.insert(promotion.swap.incoming);
    ++parts_.session.statistics.promotions;
  }
}

void Promoter::end_run(double link_rate) {
  for (const Saved& saved : std::exchange(saved_in_run_, {})) adopt(saved);
  start_swaps();
  chosen_ = parts_.cache.begin_swaps(link_rate, parts_.options().adaptive);
  for (const ExpertCache::Swap& swap : chosen_) {
    if (swap.outgoing != ExpertCache::kAbsent) changed_.insert(swap.outgoing);
  }
}

// This costs the link nothing. The victim's tasks are earlier in the stream.
void Promoter::admit(int layer, int expert, const uint8_t* passing, cuda::Stream stream) {
  const auto swap = parts_.cache.swap_within_layer(parts_.cache.entry(layer, expert));
  if (!swap) return;
  changed_.insert({swap->incoming, swap->outgoing});
  saved_in_run_.push_back(save(swap->outgoing, swap->slot, stream));
  cuda::copy(address_of(swap->incoming, swap->slot), passing, parts_.layers[layer].layout.bytes, stream);
  ++parts_.session.statistics.promotions;
}

void Promoter::resize(std::span<const int> slots) {
  const cuda::Stream stream = parts_.uploader.stream();
  for (int size_class = 0; size_class < std::ssize(slots); ++size_class) {
    const int wanted = slots[size_class], present = parts_.cache.slots(size_class);
    if (wanted >= present) {
      parts_.memory.resize(size_class, wanted);
      parts_.cache.resize(size_class, wanted);
      continue;
    }
    start_swaps();
    cuda::synchronize(stream);
    finish_swaps();
    const int64_t bytes = parts_.plan.classes[size_class].slot_bytes;
    std::vector<Saved> saved;
    for (const auto [entry, from, to] : parts_.cache.resize(size_class, wanted)) {
      changed_.insert(entry);
      if (to == ExpertCache::kAbsent) {
        saved.push_back(save(entry, from, stream));
      } else {
        cuda::copy(address_of(entry, to), address_of(entry, from), bytes, stream);
      }
    }
    cuda::synchronize(stream);
    for (const Saved& each : saved) adopt(each);
    parts_.memory.resize(size_class, wanted);
  }
}

}  // namespace spillway::offload
