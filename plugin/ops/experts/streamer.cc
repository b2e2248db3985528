#include "ops/experts/streamer.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace spillway::ops {

Streamer::Streamer(std::span<const cuda::PlacedLayer> layers, const offload::ExpertCache& cache,
                   const offload::Plan& plan, int wave_experts, uint8_t* working, Uploader& uploader,
                   Parallel& parallel)
    : layers_(layers),
      cache_(cache),
      uploader_(uploader),
      parallel_(parallel),
      wave_experts_(wave_experts),
      counts_(cuda::allocate_pinned(kMaxExperts * sizeof(int), "route counts")) {
  const int64_t slots = plan.working_bytes / plan.largest_slot;
  const int64_t count = std::min(slots, std::clamp<int64_t>(slots / wave_experts, 3, 8));
  buffer_bytes_ = plan.working_bytes / count / SlotLayout::kAlignment * SlotLayout::kAlignment;
  for (int64_t i = 0; i < count; ++i) buffers_.push_back({working + i * buffer_bytes_, {}, {}});
}

std::vector<int> Streamer::absent_experts(int layer) const {
  std::vector<int> experts;
  for (int expert = 0; expert < layers_[layer].layer.experts; ++expert) {
    if (cache_.slot(cache_.entry(layer, expert)) == offload::ExpertCache::kAbsent) experts.push_back(expert);
  }
  return experts;
}

size_t Streamer::wave_size(int layer) const {
  return std::min<int64_t>(wave_experts_, buffer_bytes_ / layers_[layer].layout.bytes);
}

void Streamer::add_waves(int layer, std::span<const int> experts) {
  const size_t most = wave_size(layer);
  waves_layer_ = layer;
  for (size_t first = 0; first < experts.size(); first += most) {
    const auto part = experts.subspan(first, std::min(most, experts.size() - first));
    waves_.push_back({&buffers_[turn_++ % buffers_.size()], {part.begin(), part.end()}});
  }
}

void Streamer::fill(int layer, const Wave& wave) {
  wave.buffer->drained.hold(uploader_.stream());
  uint8_t* slot = wave.buffer->memory;
  for (int expert : wave.experts) {
    uploader_.upload(layer, expert, slot, &parallel_);
    slot += layers_[layer].layout.bytes;
  }
  wave.buffer->filled.record(uploader_.stream());
}

// The resident experts' tasks come first, and their number is returned; then each wave's.
int Streamer::make_tasks(const cuda::PlacedLayer& placed, const ExpertCall& call,
                         const cuda::Workspace& workspace, cuda::Stream stream) {
  if (const size_t room = cuda::most_tasks(placed.layer, call.rows, call.type); room > task_room_) {
    tasks_ = cuda::allocate_pinned(room * sizeof(cuda::Task), "expert tasks");
    task_room_ = room;
  }
  const int* counts = reinterpret_cast<const int*>(counts_.get());
  std::vector<int> first(placed.layer.experts);
  std::exclusive_scan(counts, counts + placed.layer.experts, first.begin(), 0);

  const int capacity = cuda::task_capacity(placed.layer, call.rows, call.type);
  auto* const tasks = reinterpret_cast<cuda::Task*>(tasks_.get());
  int size = 0;
  const auto add = [&](int expert, const uint8_t* slots, int64_t slot) {
    for (int done = 0; done < counts[expert]; done += capacity) {
      tasks[size++] = {placed.layout.weights_in(slots + slot * placed.layout.bytes), expert,
                       first[expert] + done, std::min(capacity, counts[expert] - done)};
    }
  };
  for (int expert = 0; expert < placed.layer.experts; ++expert) {
    const int slot = cache_.slot(cache_.entry(placed.index, expert));
    if (slot != offload::ExpertCache::kAbsent) add(expert, placed.slots, slot);
  }
  const int resident = size;
  for (Wave& wave : waves_) {
    wave.first_task = size;
    for (int slot = 0; slot < std::ssize(wave.experts); ++slot)
      add(wave.experts[slot], wave.buffer->memory, slot);
    wave.task_count = size - wave.first_task;
  }
  cuda::send_tasks({tasks, tasks + size}, workspace, stream);
  return resident;
}

// Keeps the link busy until the layer's routing is known, with the experts that it most likely needs.
void Streamer::copy_ahead(int layer) {
  std::vector<int> experts = absent_experts(layer);
  std::ranges::stable_sort(experts, std::greater{},
                           [&](int expert) { return cache_.score(cache_.entry(layer, expert)); });
  experts.resize(std::min(experts.size(), wave_size(layer) * (buffers_.size() - 1)));
  add_waves(layer, experts);
  for (const Wave& wave : waves_) fill(layer, wave);
}

std::span<const int> Streamer::run(int layer, const ExpertCall& call, const cuda::Workspace& workspace,
                                   cuda::Stream stream) {
  const cuda::PlacedLayer& placed = layers_[layer];
  require(!cuda::is_capturing(stream), "offloaded experts are streamed for ", call.rows,
          " rows, which a CUDA graph cannot hold; set the run entry gpu_graph_id to -1, or raise "
          "session.moe.offload.async_max_tokens");
  const std::span counts(reinterpret_cast<int*>(counts_.get()), placed.layer.experts);
  cuda::route_batch(placed, call, workspace, counts.data(), stream);
  routed_.record(stream);
  routed_.wait();

  if (waves_layer_ != layer) waves_.clear();
  const size_t ahead = waves_.size();
  std::vector<int> needed = absent_experts(layer);
  const size_t absent = needed.size();
  const size_t unused = std::erase_if(needed, [&](int expert) { return counts[expert] == 0; });
  for (const Wave& wave : waves_) {
    for (int expert : wave.experts) std::erase(needed, expert);
  }
  add_waves(layer, needed);

  cuda::run_tasks(placed, call, workspace, 0, make_tasks(placed, call, workspace, stream), stream);
  for (size_t i = 0; i < waves_.size(); ++i) {
    const Wave& wave = waves_[i];
    if (i >= ahead) fill(layer, wave);
    wave.buffer->filled.hold(stream);
    cuda::run_tasks(placed, call, workspace, wave.first_task, wave.task_count, stream);
    wave.buffer->drained.record(stream);
  }
  cuda::combine(placed.layer, call, workspace, stream);

  waves_.clear();
  // A guess pays only while layers use nearly all their experts.
  if (layer + 1 < std::ssize(layers_) && unused * 4 <= absent) copy_ahead(layer + 1);
  return counts;
}

void Streamer::settle() {
  if (waves_.empty()) return;
  waves_.clear();
  cuda::synchronize(uploader_.stream());
}

}  // namespace spillway::ops
