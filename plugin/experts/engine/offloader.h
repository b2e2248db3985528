// What a session has beyond resident layers when its experts do not all fit: the ways in which misses are
// served, and the upkeep of the cache between runs.
#pragma once

#include <deque>
#include <set>

#include "experts/engine/host_tier.h"
#include "experts/engine/streamer.h"

namespace spillway::offload {

class Offloader {
 public:
  // Gives the layers their slot tables. `precisions` has an entry a layer.
  Offloader(const OffloadParts& parts, std::vector<cpu::Precision> precisions);
  ~Offloader();

  const char* source_name() const { return tier_.source_name(); }

  // The most rows that one step, or one batch, of this layer can take.
  int step_rows(int layer) const;
  int batch_rows(int layer, DType type) const { return streamer_.most_rows(layer, type); }

  void run_step(int layer, const ExpertCall& call, const cuda::Workspace& workspace, cuda::Stream stream,
                cuda::Fault* fault);
  // The batch is a part, or all, of a prompt of `prompt_rows`. `check` is called for each expert that it
  // uses.
  void run_batch(int layer, const ExpertCall& call, int prompt_rows, cuda::Stream stream,
                 const std::function<void(int)>& check);

  void begin_run(cuda::Stream stream, RunEntries entries);
  // Starts the copies of the swaps that the last run chose. It is best called while the GPU is busy.
  void start_promotions();
  void observe(const cuda::Record& record);  // of a decode step
  void end_run();

 private:
  struct Promotion {
    ExpertCache::Swap swap;
    cuda::Event copied;
  };

  uint8_t* pin(int64_t bytes);
  cuda::Mailbox create_mailbox();
  uint8_t* address_of(const ExpertCache::Swap& swap) const;
  uint8_t* admit(int layer, int expert);
  void update_device(cuda::Stream stream);

  const OffloadParts parts_;
  HostTier tier_;
  cuda::Owned<uint8_t> slot_table_, working_;
  std::vector<cuda::Owned<uint8_t>> pinned_;
  cuda::Doorbell* const doorbell_;
  const cuda::Mailbox mailbox_;
  MissServer server_;
  Streamer streamer_;
  cuda::SideStream hits_stream_;

  MissSplit split_;
  MissSplit::Step step_;
  // By layer: the rows of this run, which age the cache.
  std::vector<int> decode_rows_, prompt_rows_;
  bool warm_up_ = false;

  // A victim leaves the device's table before the run during which its slot is overwritten, and the newcomer
  // enters it only once its copy is complete.
  std::deque<Promotion> promotions_;
  size_t started_ = 0;
  std::set<int> changed_;  // entries whose slots the device has yet to learn
};

}  // namespace spillway::offload
