// What a session has beyond resident layers when its experts do not all fit: the ways in which misses are
// served, and the upkeep of the cache between runs.
#pragma once

#include <deque>

#include "offload/split.h"
#include "ops/experts/host_tier.h"
#include "ops/experts/miss_server.h"
#include "ops/experts/streamer.h"

namespace spillway::ops {

class Offloader {
 public:
  struct Parts {
    const Options& options;
    const offload::Plan& plan;
    Statistics& statistics;
    offload::HostStore& store;
    Uploader& uploader;
    cpu::WorkerPool& pool;
    offload::ExpertCache& cache;
    std::span<cuda::PlacedLayer> layers;  // these are given their slot tables
  };

  Offloader(Parts parts, HostTier tier, std::vector<cpu::Precision> precisions);

  // The most rows whose misses one step of this layer can serve.
  int step_rows(int layer) const;
  void run_step(int layer, const ExpertCall& call, const cuda::Workspace& workspace, cuda::Stream stream,
                cuda::Fault* fault);
  // Returns how many routes each expert had.
  std::span<const int> run_batch(int layer, const ExpertCall& call, const cuda::Workspace& workspace,
                                 cuda::Stream stream);

  void begin_run(cuda::Stream stream);
  // Starts the copies of the swaps that the last run chose. It is best called while the GPU is busy.
  void start_promotions();
  void observe(const cuda::Record& record);  // of a decode step
  void end_run();

 private:
  struct Promotion {
    offload::ExpertCache::Swap swap;
    cuda::Event copied;
  };

  cuda::Mailbox create_mailbox();

  const Parts parts_;
  const HostTier tier_;
  cuda::Owned<uint8_t> slot_table_, working_;
  std::vector<cuda::Owned<uint8_t>> pinned_;
  const cuda::Mailbox mailbox_;
  Streamer streamer_;
  MissServer server_;

  offload::MissSplit split_;
  offload::MissSplit::Step step_;
  int step_tokens_ = 0;

  // A victim leaves the device's table before the run during which its slot is overwritten, and the newcomer
  // enters it only once its copy is complete.
  std::deque<Promotion> promotions_;
  size_t started_ = 0;
  std::vector<cuda::SlotChange> changes_;  // that the device has yet to see
};

}  // namespace spillway::ops
