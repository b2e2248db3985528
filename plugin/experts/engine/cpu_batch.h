// The experts that the CPU computes for one layer of a prompt, while the others are streamed.
#pragma once

#include "cuda/experts/experts.h"
#include "experts/engine/miss_server.h"
#include "experts/engine/parts.h"
#include "experts/policy/split.h"

namespace spillway::offload {

class CpuBatch {
 public:
  CpuBatch(const OffloadParts& parts, MissServer& server);

  // Takes the CPU's experts out of `needed`, and starts on them. `counts` and `first` locate each expert's
  // routes among the sorted ones, and the link has `queued_bytes` of this layer still to copy.
  void start(const cuda::PlacedLayer& placed, const ExpertCall& call, const cuda::Workspace& workspace,
             std::span<const int> counts, std::span<const int> first, int64_t queued_bytes,
             std::vector<int>& needed, cuda::Stream stream);

  // Waits for them, and puts their results in the workspace.
  void finish(const cuda::PlacedLayer& placed, const cuda::Workspace& workspace, cuda::Stream stream);

  Parallel* idle_workers() const { return server_.idle() ? &parts_.pool : nullptr; }
  void observe_pcie(const Lane& seen) { split_.observe_pcie(seen); }
  double link_rate() const { return split_.link_rate(); }

 private:
  int64_t lay_out(const ExpertLayer& layer);
  void compute(int layer);

  const OffloadParts parts_;
  MissServer& server_;
  BatchSplit split_;
  cuda::Event lent_;
  bool started_ = false;

  // All below belongs to the server while it is not idle.
  cuda::Owned<uint8_t> memory_;  // pinned
  float *input_ = nullptr, *inner_ = nullptr, *outer_ = nullptr;
  std::span<int> places_;
  std::vector<int> experts_, counts_;
  double seconds_ = 0;
};

}  // namespace spillway::offload
