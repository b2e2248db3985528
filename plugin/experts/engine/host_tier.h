// Where the experts that the device lacks come from: it chooses the source, and sizes the host memory for it.
#pragma once

#include <future>
#include <thread>

#include "cuda/experts/journal.h"
#include "experts/engine/pinning.h"
#include "experts/engine/uploader.h"

namespace spillway::offload {

// The part of `pinned_bytes` through which the uploader stages.
int64_t upload_staging_bytes(const Options& options);

class HostTier {
 public:
  // Throws the reason if the source that the options name cannot be had. The arguments outlive it.
  HostTier(const Options& options, const Plan& plan, HostStore& store, Uploader& uploader, const Log& log);
  ~HostTier();

  // Pinning files reads all of them. So if they are still on disk, the session starts without, and a thread
  // reads and pins them from the first run on. Says whether that has just been taken into use.
  bool upgrade();

  std::string describe() const;
  HostCache& cache() { return cache_; }
  bool is_all_pinned() const { return all_.has_value(); }
  // Pinned memory in which workers lay misses out for the GPU; 0 if they never do.
  int64_t mailbox_bytes() const { return mailbox_bytes_; }

  // Where the GPU can read an expert during the next run, if it can.
  std::optional<cuda::HostAddresses> locate(int entry, int layer, int expert) const;
  bool is_pinned(int entry) const { return all_ || cache_.exposed(entry); }

  // Fills a slot by the uploader's next `flush`. The copy must end within this run.
  void upload(int entry, int layer, int expert, uint8_t* slot, Parallel* parallel);
  // The same for a copy that may last for as long as the result is kept.
  HostCache::Hold upload_in_background(int entry, int layer, int expert, uint8_t* slot);

 private:
  // All of the store, or else slots for the most used experts.
  struct Pinned {
    std::optional<PinnedStore> all;
    std::optional<SlotMemory> slots;
    std::string refusal;
  };

  bool must_read() const;
  int64_t lacking_bytes() const;
  int64_t most_pinned() const;
  void start_reads();
  Pinned pin(const std::stop_token& stop) const;
  void use(Pinned pinned);

  const Options& options_;
  const Plan& plan_;
  HostStore& store_;
  Uploader& uploader_;
  const Log& log_;
  int64_t mailbox_bytes_ = 0;
  std::optional<PinnedStore> all_;
  std::optional<SlotMemory> slots_;
  HostCache cache_;

  bool will_pin_ = false;
  std::future<Pinned> pinned_;
  std::jthread pinner_;
};

}  // namespace spillway::offload
