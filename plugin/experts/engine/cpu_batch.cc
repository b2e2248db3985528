#include "experts/engine/cpu_batch.h"

#include <algorithm>
#include <numeric>

namespace spillway::offload {

CpuBatch::CpuBatch(const OffloadParts& parts, MissServer& server)
    : parts_(parts), server_(server), split_(parts.options().cpu_execution, parts.pool.threads()) {}

// Returns how many routes fit.
int64_t CpuBatch::lay_out(const ExpertLayer& layer) {
  const int64_t bytes = parts_.options().host_working_bytes;
  if (!memory_) memory_ = cuda::allocate_pinned(bytes, "session.moe.offload.host_working_bytes");
  const int64_t routes = bytes / ((int64_t{2} * layer.width() + layer.inner() + 1) * 4);
  input_ = reinterpret_cast<float*>(memory_.get());
  inner_ = input_ + routes * layer.width();
  outer_ = inner_ + routes * layer.inner();
  places_ = {reinterpret_cast<int*>(outer_ + routes * layer.width()), size_t(routes)};
  return routes;
}

void CpuBatch::start(const cuda::PlacedLayer& placed, const ExpertCall& call,
                     const cuda::Workspace& workspace, std::span<const int> counts,
                     std::span<const int> first, int64_t queued_bytes, std::vector<int>& needed,
                     cuda::Stream stream) {
  started_ = false;
  if (parts_.options().cpu_execution == false || !server_.idle()) return;
  const auto is_pinned = [&](int expert) {
    return parts_.tier.is_pinned(parts_.cache.entry(placed.index, expert));
  };
  if (!std::ranges::all_of(needed, is_pinned)) {
    // The workers can either compute or stage. Computing is the quicker for few routes.
    constexpr int64_t kFewRoutes = 8;
    int64_t routes = 0;
    for (const int expert : needed) routes += counts[expert];
    if (routes > kFewRoutes * std::ssize(needed)) return;
  }
  std::ranges::stable_sort(needed, {}, [&](int expert) { return counts[expert]; });
  counts_.clear();
  for (int expert : needed) counts_.push_back(counts[expert]);
  counts_.resize(split_.cpu_experts(counts_, placed.layout.bytes, queued_bytes, lay_out(placed.layer)));
  counts_.resize(std::min<size_t>(counts_.size(), parts_.tier.cache().room(placed.index)));
  if (counts_.empty()) return;
  experts_.assign(needed.begin(), needed.begin() + std::ssize(counts_));
  needed.erase(needed.begin(), needed.begin() + std::ssize(counts_));

  size_t routes = 0;
  for (int expert : experts_) {
    for (int i = 0; i < counts[expert]; ++i) places_[routes++] = first[expert] + i;
  }
  places_ = places_.first(routes);
  cuda::list_lent_routes(places_, workspace, stream);
  cuda::lend_routes(placed.layer, call, workspace, int(routes), input_, stream);
  lent_.record(stream);
  lent_.wait();
  server_.post([this, layer = placed.index] { compute(layer); });
  started_ = true;
}

void CpuBatch::compute(int index) {
  const auto start = std::chrono::steady_clock::now();
  ExpertLayer layer = parts_.store.layer(index);
  layer.routing.top_k = 1;  // each route has a copy of its input row
  std::vector<int> routes(places_.size());
  std::iota(routes.begin(), routes.end(), 0);
  const HostCache::Acquired held = parts_.tier.cache().acquire(index, experts_, parts_.pool);
  std::vector<cpu::ExpertTask> tasks;
  for (size_t i = 0, done = 0; i < experts_.size(); done += counts_[i++]) {
    tasks.push_back({experts_[i], held.weights[i], std::span(routes).subspan(done, counts_[i])});
  }
  const cpu::Precision precision = server_.precision(index);
  cpu::expand(layer, tasks, input_, static_cast<int>(routes.size()), layer.inner(), inner_, precision,
              parts_.pool);
  cpu::contract(layer, tasks, inner_, layer.width(), outer_, precision, parts_.pool);
  seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void CpuBatch::finish(const cuda::PlacedLayer& placed, const cuda::Workspace& workspace,
                      cuda::Stream stream) {
  if (!std::exchange(started_, false)) return;
  const int deadline = parts_.options().doorbell_deadline_ms;
  if (!server_.await_idle(std::chrono::milliseconds(deadline)))
    fail(cuda::describe({cuda::Fault::doorbell_deadline, deadline}));
  server_.rethrow_failure();
  split_.observe_cpu(counts_, placed.layout.bytes, seconds_);
  cuda::take_back_routes(placed.layer, workspace, int(places_.size()), outer_, stream);
}

}  // namespace spillway::offload
