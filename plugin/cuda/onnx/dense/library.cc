#include "cuda/onnx/dense/library.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "cuda/runtime/graph.h"

namespace spillway::cuda {
namespace {

constexpr uint64_t kCaptured = UINT64_MAX;
constexpr int kLaunches = 4, kRounds = 3;
constexpr double kLeastGain = 0.03;  // less could be noise

// Replays graphs on a stream of its own, since `user` may be capturing. The inputs then hold anything, which
// does for timing, and the real output is left alone.
size_t fastest(const std::vector<Plan>& plans, Buffers buffers, const Scratch& scratch, Stream user) {
  const int64_t bytes = std::ranges::max(plans, {}, &Plan::workspace_bytes).workspace_bytes;
  void* workspace = bytes > 0 ? scratch(bytes) : nullptr;
  buffers.output = scratch(buffers.output_bytes);
  if (!is_capturing(user)) synchronize(user);

  const Owned<CUstream_st> stream = create_stream();
  size_t best = 0;
  double to_beat = INFINITY;
  for (size_t i = 0; i < plans.size(); ++i) {
    const auto launch = [&] {
      for (int count = 0; count < kLaunches; ++count) plans[i].launch(buffers, workspace, stream.get());
    };
    if (const double time = least_seconds(launch, kRounds, stream.get()); time < to_beat)
      best = i, to_beat = time * (1 - kLeastGain);
  }
  return best;
}

}  // namespace

void* open_nvidia_library(const char* name) {
  try {
    return os::open_library(name);
  } catch (const Error& error) {
    throw Unsupported(
        concat(error.what(), "; install it with: pip install \"onnxruntime-ep-spillway[nvidia]\""));
  }
}

void PlanCache::run(const Key& key, const std::function<std::vector<Plan>()>& propose, const Buffers& buffers,
                    const Scratch& scratch, Stream stream) {
  auto found = entries_.find(key);
  if (found == entries_.end()) {
    const std::vector<Plan> plans = propose();
    const Plan& chosen = plans[plans.size() > 1 ? fastest(plans, buffers, scratch, stream) : 0];
    if (entries_.size() >= kCapacity) {
      const auto oldest =
          std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_use; });
      if (oldest->second.last_use != kCaptured) entries_.erase(oldest);
    }
    found = entries_.emplace(key, Entry{chosen, 0}).first;
  }
  auto& [plan, last_use] = found->second;
  last_use = is_capturing(stream) ? kCaptured : std::max(last_use, ++uses_);
  plan.launch(buffers, plan.workspace_bytes > 0 ? scratch(plan.workspace_bytes) : nullptr, stream);
}

}  // namespace spillway::cuda
