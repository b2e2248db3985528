#include "experts/engine/streamer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace spillway::offload {

Streamer::Streamer(const OffloadParts& parts, MissServer& server, Admit admit)
    : parts_(parts),
      admit_(std::move(admit)),
      cpu_(parts, server),
      working_(parts.memory.working()),
      counts_(cuda::allocate_pinned(kMaxExperts * sizeof(int), "route counts")) {}

int Streamer::most_rows(int layer, DType type) const {
  const int64_t working = parts_.plan.working_bytes, slot = parts_.plan.largest_slot;
  const int64_t for_waves = std::max({working / 4, std::min(3 * slot, working / 2), slot});
  return cuda::rows_within(parts_.layers[layer].layer, type, working - for_waves);
}

// The workspace only grows within a run, so that layers of several sizes do not undo each other's copying
// ahead.
cuda::Workspace Streamer::make_room(const ExpertLayer& layer, const ExpertCall& call) {
  const int64_t bytes = cuda::Workspace(layer, call.rows, call.type, nullptr).bytes;
  const int64_t aligned = parts_.plan.working_bytes / SlotLayout::kAlignment * SlotLayout::kAlignment;
  if (bytes > workspace_bytes_) {
    settle();
    const int64_t slots = (aligned - bytes) / parts_.plan.largest_slot;
    require(slots > 0, "session.moe.offload.device_working_bytes is ", parts_.plan.working_bytes,
            ", but a prompt needs ", bytes + parts_.plan.largest_slot);
    const int64_t wanted =
        std::clamp<int64_t>(slots / parts_.options().prefill_wave_experts, 4, kMostBuffers);
    buffer_count_ = static_cast<int>(std::min(slots, wanted));
    buffer_bytes_ = slots / buffer_count_ * parts_.plan.largest_slot;
    workspace_bytes_ = bytes;
  }
  return {layer, call.rows, call.type, working_ + aligned - workspace_bytes_};
}

std::vector<int> Streamer::absent_experts(int layer) const {
  std::vector<int> experts;
  for (int expert = 0; expert < parts_.layers[layer].layer.experts; ++expert) {
    if (parts_.cache.slot(parts_.cache.entry(layer, expert)) == ExpertCache::kAbsent)
      experts.push_back(expert);
  }
  return experts;
}

size_t Streamer::wave_size(int layer) const {
  return std::min<int64_t>(parts_.options().prefill_wave_experts,
                           buffer_bytes_ / parts_.layers[layer].layout.bytes);
}

void Streamer::add_waves(int layer, std::span<const int> experts) {
  const size_t most = wave_size(layer);
  waves_layer_ = layer;
  for (size_t first = 0; first < experts.size(); first += most) {
    const auto part = experts.subspan(first, std::min(most, experts.size() - first));
    next_buffer_ = (next_buffer_ + 1) % buffer_count_;
    waves_.push_back({next_buffer_, {part.begin(), part.end()}});
  }
}

void Streamer::fill(int layer, const Wave& wave) {
  const cuda::Stream copies = parts_.uploader.stream();
  const int64_t slot_bytes = parts_.layers[layer].layout.bytes;
  Buffer& buffer = buffers_[wave.buffer];
  buffer.unmeasured_bytes = 0;
  buffer.drained.hold(copies);
  buffer.started.record(copies);
  uint8_t* slot = memory_of(wave);
  for (int expert : wave.experts) {
    parts_.tier.upload(parts_.cache.entry(layer, expert), layer, expert, slot, cpu_.idle_workers());
    slot += slot_bytes;
  }
  parts_.uploader.flush();
  buffer.filled.record(copies);
  buffer.unmeasured_bytes = std::ssize(wave.experts) * slot_bytes;
}

// Learns the link's rate from finished copies, and returns about how much of the waves is still to come.
int64_t Streamer::survey_link(int layer) {
  for (Buffer& buffer : buffers_) {
    if (buffer.unmeasured_bytes == 0 || !buffer.filled.done()) continue;
    cpu_.observe_pcie(
        {double(std::exchange(buffer.unmeasured_bytes, 0)), buffer.filled.seconds_since(buffer.started)});
  }
  int64_t bytes = 0;
  for (const Wave& wave : waves_) {
    const int64_t size = std::ssize(wave.experts) * parts_.layers[layer].layout.bytes;
    if (buffers_[wave.buffer].unmeasured_bytes > 0) bytes += bytes == 0 ? size / 2 : size;
  }
  return bytes;
}

// The resident experts' tasks come first, and their number is returned; then each wave's.
int Streamer::make_tasks(const cuda::PlacedLayer& placed, const ExpertCall& call,
                         const cuda::Workspace& workspace, std::span<const int> counts,
                         std::span<const int> first, cuda::Stream stream) {
  if (const size_t room = cuda::most_tasks(placed.layer, call.rows, call.type); room > task_room_) {
    tasks_ = cuda::allocate_pinned(2 * room * sizeof(cuda::Task), "expert tasks");
    task_room_ = 2 * room;
  }
  const int capacity = cuda::task_capacity(placed.layer, call.rows, call.type);
  auto* const tasks = reinterpret_cast<cuda::Task*>(tasks_.get());
  int size = 0;
  const auto add = [&](int expert, const uint8_t* slots, int64_t slot) {
    for (int done = 0; done < counts[expert]; done += capacity) {
      tasks[size++] = {slots + slot * placed.layout.bytes, expert, first[expert] + done,
                       std::min(capacity, counts[expert] - done)};
    }
  };
  for (int expert = 0; expert < placed.layer.experts; ++expert) {
    const int slot = parts_.cache.slot(parts_.cache.entry(placed.index, expert));
    if (slot != ExpertCache::kAbsent) add(expert, placed.slots, slot);
  }
  const int resident = size;
  for (Wave& wave : waves_) {
    wave.first_task = size;
    for (int slot = 0; slot < std::ssize(wave.experts); ++slot)
      add(wave.experts[slot], memory_of(wave), slot);
    wave.task_count = size - wave.first_task;
  }
  cuda::send_tasks({tasks, tasks + size}, workspace, stream);
  return resident;
}

// Keeps the link busy during the pause, with the experts that the layer most likely needs. More would not
// help: the GPU's commands cross the link too, so the pause, in which the CPU idles, would grow.
// The layer before used this share of its absent experts.
void Streamer::copy_ahead(int layer, double used_share) {
  constexpr double kPauses = 1.5;  // the link often runs dry before the pause begins
  std::vector<int> experts = absent_experts(layer);
  const double in_time =
      kPauses * pause_seconds_ * cpu_.link_rate() / double(parts_.layers[layer].layout.bytes);
  const double likely = used_share * double(experts.size()) / 2;
  // Only a nearly sure guess is worth staging, or reading from the disk.
  if (used_share < 0.75)
    std::erase_if(experts,
                  [&](int expert) { return !parts_.tier.is_pinned(parts_.cache.entry(layer, expert)); });
  std::ranges::stable_sort(experts, std::greater{},
                           [&](int expert) { return parts_.cache.score(parts_.cache.entry(layer, expert)); });
  experts.resize(std::min({experts.size(), wave_size(layer) * (buffer_count_ - 1),
                           size_t(std::min(std::ceil(in_time), likely))}));
  add_waves(layer, experts);
  for (const Wave& wave : waves_) fill(layer, wave);
}

void Streamer::run(int layer, const ExpertCall& call, cuda::Stream stream,
                   const std::function<void(std::span<const int>)>& routed) {
  const cuda::PlacedLayer& placed = parts_.layers[layer];
  require(!cuda::is_capturing(stream), "offloaded experts are streamed for ", call.rows,
          " rows, which a CUDA graph cannot hold; set the run entry gpu_graph_id to -1, or raise "
          "session.moe.offload.async_max_tokens");
  const cuda::Workspace workspace = make_room(placed.layer, call);
  const std::span counts(reinterpret_cast<int*>(counts_.get()), placed.layer.experts);
  cuda::route_batch(placed, call, workspace, counts.data(), stream);
  routed_.record(stream);
  routed_.wait();
  if (pause_began_)
    pause_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - *pause_began_).count();
  routed(counts);
  std::vector<int> first(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), first.begin(), 0);

  if (waves_layer_ != layer) waves_.clear();
  const size_t ahead = waves_.size();
  std::vector<int> needed = absent_experts(layer);
  const size_t absent = needed.size();
  std::erase_if(needed, [&](int expert) { return counts[expert] == 0; });
  const double used_share = absent == 0 ? 1 : double(needed.size()) / double(absent);
  for (const Wave& wave : waves_) {
    for (int expert : wave.experts) std::erase(needed, expert);
  }
  cpu_.start(placed, call, workspace, counts, first, survey_link(layer), needed, stream);
  // The busiest first, so that little is left to compute when the last copy ends.
  std::ranges::stable_sort(needed, std::greater{}, [&](int expert) { return counts[expert]; });
  add_waves(layer, needed);

  cuda::run_tasks(placed, call, workspace, 0, make_tasks(placed, call, workspace, counts, first, stream),
                  stream);
  for (size_t i = 0; i < waves_.size(); ++i) {
    const Wave& wave = waves_[i];
    if (i >= ahead) fill(layer, wave);
    buffers_[wave.buffer].filled.hold(stream);
    cuda::run_tasks(placed, call, workspace, wave.first_task, wave.task_count, stream);
    for (size_t slot = 0; slot < wave.experts.size(); ++slot)
      admit_(layer, wave.experts[slot], memory_of(wave) + slot * placed.layout.bytes, stream);
    buffers_[wave.buffer].drained.record(stream);
  }
  waves_.clear();
  if (layer + 1 < std::ssize(parts_.layers)) copy_ahead(layer + 1, used_share);
  cpu_.finish(placed, workspace, stream);
  cuda::combine(placed.layer, call, workspace, stream);
  pause_began_ = std::chrono::steady_clock::now();
}

void Streamer::settle() {
  workspace_bytes_ = 0;
  pause_began_.reset();
  if (waves_.empty()) return;
  waves_.clear();
  cuda::synchronize(parts_.uploader.stream());
}

}  // namespace spillway::offload
