// What the kernels of one ONNX Runtime session share.
#pragma once

#include <filesystem>

#include "base/budget.h"
#include "base/log.h"
#include "base/tactic.h"
#include "experts/engine/source.h"
#include "ops/operator.h"

namespace spillway::offload {
class GpuExperts;
}

namespace spillway::ops {

class Libraries;
class TacticCache;

// The provider calls all of this with the session's GPU current, if it has one.
class Session {
 public:
  // `budget` is null on the CPU device.
  Session(Device device, Options options, Log log, std::shared_ptr<Budget> budget);
  ~Session();

  Device device() const { return device_; }
  const Options& options() const { return options_; }
  const Log& log() const { return log_; }
  Statistics& statistics() { return *statistics_; }
  const std::shared_ptr<Budget>& budget() const { return budget_; }
  cpu::Precision cpu_precision(DType activations) const;

  // Known before the experts are placed.
  std::filesystem::path model_path;   // empty for a model given as bytes
  std::filesystem::path source_root;  // against which relative paths in options resolve
  int64_t kv_cache_bytes = 0;         // attention kernels add what their caches will take

  std::function<void()> trim = [] {};  // the provider's way to free what its arenas hold unused

  // How integer experts are read that neither state nor show their layout.
  bool integers_are_prepacked;

  std::shared_ptr<Libraries> libraries;  // cuBLASLt and cuDNN, set by the first kernel that may use them

  // At kernel creation: a file whose bytes a kernel reads in place. A run fails once one has changed, as it
  // would give other results, or fault past a new end.
  void watch(const std::string& path);
  void require_unchanged_files() const;

  // For a dense product, at kernel creation. `weights` need no data.
  Tactics tactics_of(const Bank& weights, DType type);

  // GPU only. Layers are added at kernel creation; the result names the layer to `run_experts`.
  int add_experts(offload::ExpertSource source);
  int expert_layers() const;
  void run_experts(int layer, const ExpertCall& call, Context& context);
  cuda::SideStream* side_stream();  // as in GpuExperts

  // Saves new tactics and places the experts, once every kernel exists and the other weights are on the
  // device. Later calls do nothing, so the first run can stand in where the runtime has no hook for this.
  void finish_initialization();

  // These bracket every run and every replay of a graph, outside capture. `after_launch` is optional: it does
  // host work that can overlap a replay. So is `await`, which may wait for the stream. `end_run` comes after
  // the stream is synchronized, also if the run failed.
  void begin_run(cuda::Stream stream, RunEntries entries);
  void after_launch();
  void await(cuda::Stream stream);
  void end_run();

 private:
  Device device_;
  Options options_;
  Log log_;
  std::shared_ptr<Budget> budget_;
  std::shared_ptr<Statistics> statistics_;
  std::map<std::string, os::File> watched_;
  std::shared_ptr<offload::GpuExperts> experts_;
  std::shared_ptr<TacticCache> tactics_;
};

}  // namespace spillway::ops
