// Offloaded prefill: the experts that are not resident pass through the working memory in waves, each
// copied while an earlier one computes.
#pragma once

#include "cuda/experts/experts.h"
#include "offload/cache.h"
#include "ops/experts/uploader.h"

namespace spillway::ops {

class Streamer {
 public:
  Streamer(std::span<const cuda::PlacedLayer> layers, const offload::ExpertCache& cache,
           const offload::Plan& plan, int wave_experts, uint8_t* working, Uploader& uploader,
           Parallel& parallel);

  // Waits for the layer's routing, so it cannot be captured. Returns how many routes each expert has.
  std::span<const int> run(int layer, const ExpertCall& call, const cuda::Workspace& workspace,
                           cuda::Stream stream);

  // Drops what was copied ahead, and leaves the working memory to others.
  void settle();

 private:
  struct Buffer {
    uint8_t* memory;
    cuda::Event filled, drained;
  };
  struct Wave {
    Buffer* buffer;
    std::vector<int> experts;  // in the order of their slots
    int first_task = 0, task_count = 0;
  };

  std::vector<int> absent_experts(int layer) const;
  size_t wave_size(int layer) const;
  void add_waves(int layer, std::span<const int> experts);
  void fill(int layer, const Wave& wave);
  int make_tasks(const cuda::PlacedLayer& placed, const ExpertCall& call, const cuda::Workspace& workspace,
                 cuda::Stream stream);
  void copy_ahead(int layer);

  const std::span<const cuda::PlacedLayer> layers_;
  const offload::ExpertCache& cache_;
  Uploader& uploader_;
  Parallel& parallel_;
  const int wave_experts_;
  int64_t buffer_bytes_;
  std::vector<Buffer> buffers_;
  size_t turn_ = 0;

  std::vector<Wave> waves_;  // of `waves_layer_`. Between calls these are the ones copied ahead.
  int waves_layer_ = -1;
  cuda::Event routed_;
  cuda::Owned<uint8_t> counts_, tasks_{nullptr, nullptr};  // pinned
  size_t task_room_ = 0;
};

}  // namespace spillway::ops
