// What the expert engine is given: by each expert operator, and by the session.
#pragma once

#include <filesystem>

#include "base/budget.h"
#include "base/error.h"
#include "base/os.h"
#include "cpu/experts.h"
#include "experts/policy/options.h"
#include "experts/policy/statistics.h"

namespace spillway::offload {

// An expert layer whose banks point into host memory that lasts as long as the kernel.
struct ExpertSource {
  struct Tensor {
    const void* data;
    int64_t bytes;
    std::optional<os::FileRegion> file;
  };

  std::string name;
  ExpertLayer layer;
  std::vector<Tensor> tensors;  // that are the banks' planes
  DType type;                   // of the activations
  cpu::Precision cpu_precision;
  // If set, it is shown each expert before or at its first use, and throws if the bytes are damaged.
  std::function<void(int expert, const ExpertWeights& weights)> check;
};

// These outlive the engine.
struct SessionParts {
  const Options& options;
  const Log& log;
  Statistics& statistics;
  const std::shared_ptr<Budget>& budget;
  const std::function<void()>& trim;  // frees what the session's arenas hold unused
};

}  // namespace spillway::offload
