// Offloaded prefill: the experts that are not resident pass through the working memory in waves, each
// copied while an earlier one computes. The CPU takes those with the fewest routes.
#pragma once

#include "experts/engine/cpu_batch.h"

namespace spillway::offload {

class Streamer {
 public:
  // Shown each expert that has been streamed, which stays at `passing` for the work queued on `stream` so
  // far.
  using Admit = std::function<void(int layer, int expert, const uint8_t* passing, cuda::Stream stream)>;

  Streamer(const OffloadParts& parts, MissServer& server, Admit admit);

  // The most rows whose workspace leaves room for the waves.
  int most_rows(int layer, DType type) const;

  // Waits for the layer's routing, so it cannot be captured. `routed` is told how many routes each expert
  // has.
  void run(int layer, const ExpertCall& call, cuda::Stream stream,
           const std::function<void(std::span<const int>)>& routed);

  // Drops what was copied ahead, and leaves the working memory to others.
  void settle();

 private:
  static constexpr int kMostBuffers = 8;

  struct Buffer {
    cuda::Event started = cuda::Event(true), filled = cuda::Event(true), drained = cuda::Event();
    int64_t unmeasured_bytes = 0;  // of its last fill
  };
  struct Wave {
    int buffer;
    std::vector<int> experts;  // in the order of their slots
    int first_task = 0, task_count = 0;
  };

  cuda::Workspace make_room(const ExpertLayer& layer, const ExpertCall& call);
  uint8_t* memory_of(const Wave& wave) const { return working_ + wave.buffer * buffer_bytes_; }
  std::vector<int> absent_experts(int layer) const;
  size_t wave_size(int layer) const;
  void add_waves(int layer, std::span<const int> experts);
  void fill(int layer, const Wave& wave);
  int64_t survey_link(int layer);
  int make_tasks(const cuda::PlacedLayer& placed, const ExpertCall& call, const cuda::Workspace& workspace,
                 std::span<const int> counts, std::span<const int> first, cuda::Stream stream);
  void copy_ahead(int layer, double used_share);

  const OffloadParts parts_;
  const Admit admit_;
  CpuBatch cpu_;

  // The working memory holds the buffers, then the workspace.
  uint8_t* const working_;
  int64_t workspace_bytes_ = 0, buffer_bytes_ = 0;
  int buffer_count_ = 0, next_buffer_ = 0;
  Buffer buffers_[kMostBuffers];

  std::vector<Wave> waves_;  // of `waves_layer_`. Between calls these are the ones copied ahead.
  int waves_layer_ = -1;
  // The pause is the time from the end of one layer's call until the next layer's routing is known.
  std::optional<std::chrono::steady_clock::time_point> pause_began_;
  double pause_seconds_ = 1e-3;
  cuda::Event routed_;
  cuda::Owned<uint8_t> counts_, tasks_;  // pinned
  size_t task_room_ = 0;
};

}  // namespace spillway::offload
