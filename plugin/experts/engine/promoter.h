// Moves experts into, within and out of the device's cache, and keeps the device's table of them true.
//
// A victim leaves that table before the run during which its slot is overwritten, and the newcomer enters it
// only once its copy is complete. Where RAM does not hold every expert, a victim is first copied there.
#pragma once

#include <deque>
#include <set>

#include "experts/engine/parts.h"

namespace spillway::offload {

class Promoter {
 public:
  explicit Promoter(const OffloadParts& parts);  // gives the layers their slot tables
  ~Promoter() { parts_.uploader.drain(); }

  const cuda::HostAddresses* host_addresses(int layer) const;

  // Before a run: takes in the copies that have ended, and the host's changes.
  void begin_run();
  bool has_news() const { return !changed_.empty(); }
  void tell_device(cuda::Controls controls, cuda::Stream stream);

  // Starts the copies of the swaps that the last run chose. It is best called while the GPU is busy.
  void start_swaps();
  // With the run's stream idle.
  void end_run(double link_rate);

  // Keeps an absent expert that a prompt has brought to `passing`, if it deserves a slot.
  void admit(int layer, int expert, const uint8_t* passing, cuda::Stream stream);

  // With no kernel of the session running: gives each class so many slots.
  void resize(std::span<const int> slots);

 private:
  struct Saved {
    int entry;
    HostCache::Hold slot;  // null if the expert needs no copy, or there is no room for one
  };
  struct Promotion {
    ExpertCache::Swap swap;
    HostCache::Hold source;
    Saved victim;
    cuda::Event copied = cuda::Event();
  };

  uint8_t* address_of(int entry, int slot) const;
  Saved save(int entry, int slot, cuda::Stream stream);
  void adopt(const Saved& saved);
  void finish_swaps();

  const OffloadParts parts_;
  const cuda::Owned<uint8_t> slot_table_, address_table_;
  std::set<int> changed_;  // entries whose places the device has yet to learn
  std::vector<ExpertCache::Swap> chosen_;
  std::deque<Promotion> copying_;
  std::vector<Saved> saved_in_run_;
};

}  // namespace spillway::offload
