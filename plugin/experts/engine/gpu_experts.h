// The expert layers of one GPU session, resident or offloaded.
#pragma once

#include <mutex>
#include <thread>

#include "experts/engine/journal.h"
#include "experts/engine/offloader.h"
#include "experts/engine/source.h"

namespace spillway::offload {

// Session forwards to this; its header says when each call is made.
class GpuExperts {
 public:
  explicit GpuExperts(SessionParts session) : session_(session) {}

  int add(ExpertSource source);
  int layer_count() const { return static_cast<int>(sources_.size()); }
  // Relative paths in options resolve against `source_root`.
  void place(const std::filesystem::path& source_root, int64_t kv_cache_bytes);
  void run(int layer, const ExpertCall& call, const cuda::Scratch& scratch, cuda::Stream stream,
           cuda::Fault* fault);

  // The GPU has time for other work while it routes a step, and while it waits for misses.
  cuda::SideStream* side_stream() { return &placement_->side_stream; }

  void begin_run(cuda::Stream stream, RunEntries entries);
  void after_launch();
  void await(cuda::Stream stream);
  void end_run();

 private:
  // All that exists only once the experts are placed. Members that start threads or copies come last.
  struct Placement {
    Plan plan;
    HostStore store;
    std::vector<cuda::Owned<uint8_t>> memory;
    Journal journal;
    std::vector<cuda::PlacedLayer> layers;
    std::optional<ExpertCache> cache;
    std::vector<uint8_t> checked;  // by the cache's entries
    cuda::SideStream side_stream;
    std::optional<cpu::WorkerPool> pool;
    std::optional<DeviceCache> device_cache;
    std::optional<Uploader> uploader;
    std::optional<HostTier> tier;
    std::optional<Offloader> offloader;
  };

  void lend(int64_t bytes);
  void allocate(Placement& placement);
  void fill(Placement& placement);
  void log_plan(const Placement& placement, int64_t free_bytes) const;
  void prepare_record(int layer, cuda::Stream stream);
  void read_journal();
  void count(const cuda::Record& record);
  void check(Placement& placement, int layer, int expert) const;

  const SessionParts session_;
  std::vector<ExpertSource> sources_;
  std::unique_ptr<Placement> placement_;
  std::set<std::pair<int, int>> unchecked_;  // layers and experts that the steps of this run have used
  bool warm_up_ = false, prompt_ = false;    // of this run

  // Any thread that allocates within the budget may ask for a loan.
  std::recursive_mutex turn_;
  std::optional<cuda::Stream> run_stream_;
  std::thread::id run_thread_;
  std::shared_ptr<void> lender_;
};

}  // namespace spillway::offload
