// What a session has beyond resident layers when its experts do not all fit: the ways in which misses are
// served, and the upkeep of the cache between runs.
#pragma once

#include "experts/engine/promoter.h"
#include "experts/engine/streamer.h"

namespace spillway::offload {

class Offloader {
 public:
  // Gives the layers their slot tables. `precisions` has an entry a layer.
  Offloader(const OffloadParts& parts, std::vector<cpu::Precision> precisions);
  ~Offloader();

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
  void after_launch() { promoter_.start_swaps(); }
  // Waits for a run without spinning, if the workers need the caller's core.
  void await(cuda::Stream stream);
  void observe(const cuda::Record& record);  // of a decode step
  void end_run();

  // Shrinks the cache until so many bytes can be allocated. `run` is the stream of a run that is open.
  void lend(int64_t bytes, std::optional<cuda::Stream> run);

 private:
  uint8_t* pin(int64_t bytes);
  cuda::Mailbox create_mailbox();
  void update_device(cuda::Stream stream);
  void take_back();

  const OffloadParts parts_;
  const bool has_watchdog_, shares_core_;
  Promoter promoter_;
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

  cuda::Event table_updated_, run_ended_ = cuda::Event(false, true);
  bool is_resizing_ = false;
  int64_t runs_since_prompt_ = 0;
  int64_t used_at_last_look_ = 0;  // of the budget
};

}  // namespace spillway::offload
