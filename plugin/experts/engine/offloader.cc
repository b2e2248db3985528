#include "experts/engine/offloader.h"

#include <algorithm>
#include <utility>

#include "cuda/runtime/memory.h"

namespace spillway::offload {

Offloader::Offloader(const OffloadParts& parts, std::vector<cpu::Precision> precisions)
    : parts_(parts),
      tier_(parts.options(), parts.plan, parts.store, parts.uploader, parts.session.log),
      slot_table_(
          cuda::allocate_within(parts.session.budget, parts.cache.size() * sizeof(int), "the slot table")),
      working_(cuda::allocate_within(parts.session.budget, parts.plan.working_bytes,
                                     "session.moe.offload.device_working_bytes")),
      doorbell_(new (pin(sizeof(cuda::Doorbell))) cuda::Doorbell{}),
      mailbox_(create_mailbox()),
      server_(parts.store, parts.pool, *doorbell_, mailbox_, std::move(precisions)),
      streamer_(parts, server_, working_.get(), std::bind_front(&Offloader::admit, this)),
      split_(parts.options().cpu_execution, parts.uploader.exposed()),
      decode_rows_(parts.layers.size()),
      prompt_rows_(parts.layers.size()) {
  for (int entry = 0; entry < parts.cache.size(); ++entry) changed_.insert(entry);
  for (cuda::PlacedLayer& placed : parts.layers) {
    placed.slot_of_expert = reinterpret_cast<int*>(slot_table_.get()) + parts.cache.entry(placed.index, 0);
    placed.shortcuts = parts.options().shortcuts;
  }
}

Offloader::~Offloader() {
  parts_.pool.stop();
  parts_.uploader.drain();
}

uint8_t* Offloader::pin(int64_t bytes) {
  return pinned_.emplace_back(cuda::allocate_pinned(bytes, "misses")).get();
}

cuda::Mailbox Offloader::create_mailbox() {
  int64_t width = 0, inner = 0;
  for (const cuda::PlacedLayer& placed : parts_.layers) {
    width = std::max<int64_t>(width, placed.layer.width());
    inner = std::max<int64_t>(inner, placed.layer.inner());
  }
  const auto floats = [&](int64_t count) { return reinterpret_cast<float*>(pin(count * sizeof(float))); };
  const int rows = std::clamp(parts_.options().async_max_tokens, 1, cuda::kStepRows);
  const int routes = std::min(rows * parts_.plan.top_k, cuda::kMaxRoutes);
  return {floats(rows * width), floats(routes * inner), floats(routes * width),
          tier_.mailbox_bytes() > 0 ? pin(tier_.mailbox_bytes()) : nullptr};
}

int Offloader::step_rows(int layer) const {
  const cuda::PlacedLayer& placed = parts_.layers[layer];
  const int64_t bytes = mailbox_.slots ? tier_.mailbox_bytes() : parts_.plan.working_bytes;
  const int64_t room = std::min<int64_t>(tier_.room(), bytes / placed.layout.bytes);
  const int most = cuda::most_step_rows(placed.layer);
  if (room >= placed.layer.experts) return most;
  return static_cast<int>(std::min<int64_t>(most, room / placed.layer.routing.top_k));
}

void Offloader::run_step(int layer, const ExpertCall& call, const cuda::Workspace& workspace,
                         cuda::Stream stream, cuda::Fault* fault) {
  streamer_.settle();
  if (!changed_.empty()) update_device(stream);  // by a batch of this run
  cuda::MissPath path{{},    doorbell_,    mailbox_, working_.get(), parts_.options().doorbell_deadline_ms,
                      fault, &hits_stream_};
  std::ranges::transform(parts_.layers[layer].layout, path.host_strips,
                         [&](const Strip& strip) { return parts_.store.strip_of(layer, strip, 0); });
  cuda::run_step(parts_.layers[layer], &path, call, workspace, true, stream);
}

void Offloader::run_batch(int layer, const ExpertCall& call, int prompt_rows, cuda::Stream stream,
                          const std::function<void(int)>& check) {
  streamer_.run(layer, call, stream, [&](std::span<const int> counts) {
    for (int expert = 0; expert < std::ssize(counts); ++expert) {
      if (counts[expert] > 0) check(expert);
      if (!warm_up_)
        parts_.cache.use_in_prompt(parts_.cache.entry(layer, expert), counts[expert], prompt_rows);
    }
  });
  if (!warm_up_) prompt_rows_[layer] += call.rows;
}

uint8_t* Offloader::address_of(const ExpertCache::Swap& swap) const {
  const cuda::PlacedLayer& placed = parts_.layers[parts_.cache.layer_of(swap.incoming)];
  return placed.slots + swap.slot * placed.layout.bytes;
}

uint8_t* Offloader::admit(int layer, int expert) {
  if (warm_up_ || !parts_.options().adaptive) return nullptr;
  const auto swap = parts_.cache.swap_within_layer(parts_.cache.entry(layer, expert));
  if (!swap) return nullptr;
  changed_.insert({swap->incoming, swap->outgoing});
  ++parts_.session.statistics.promotions;
  return address_of(*swap);
}

void Offloader::update_device(cuda::Stream stream) {
  std::vector<cuda::SlotChange> changes;
  for (int entry : changed_) changes.push_back({entry, parts_.cache.slot(entry)});
  const cuda::Controls controls{split_.cpu_share(), split_.patience(),
                                mailbox_.slots && !parts_.uploader.exposed()};
  cuda::prepare_run(reinterpret_cast<int*>(slot_table_.get()), changes, parts_.layers[0].device_journal,
                    controls, stream);
  changed_.clear();
}

void Offloader::begin_run(cuda::Stream stream, RunEntries entries) {
  warm_up_ = entries.warm_up;
  if (entries.new_turn && !warm_up_) parts_.cache.begin_turn();
  if (tier_.upgrade()) split_ = MissSplit(parts_.options().cpu_execution, true);
  for (; started_ > 0 && promotions_.front().copied.done(); promotions_.pop_front(), --started_) {
    parts_.cache.finish_swap(promotions_.front().swap);
    changed_.insert(promotions_.front().swap.incoming);
    ++parts_.session.statistics.promotions;
  }
  update_device(stream);
  if (split_.cpu_share() > 0 || !parts_.uploader.exposed()) parts_.pool.wake();
}

void Offloader::start_promotions() {
  for (; started_ < promotions_.size(); ++started_) {
    auto& [swap, copied] = promotions_[started_];
    parts_.uploader.upload(parts_.cache.layer_of(swap.incoming), parts_.cache.expert_of(swap.incoming),
                           address_of(swap), nullptr);
    copied.record(parts_.uploader.stream());
  }
}

void Offloader::observe(const cuda::Record& record) {
  if (warm_up_) return;
  const cuda::PlacedLayer& placed = parts_.layers[record.layer];
  for (int route = 0; route < record.routes; ++route)
    parts_.cache.use(parts_.cache.entry(record.layer, record.expert[route]));
  decode_rows_[record.layer] += record.routes / placed.layer.routing.top_k;
  if (record.misses == 0) return;

  int64_t cpu_bytes = 0;
  for (const Strip& strip : placed.layout) {
    const int done = strip.projection == kDown ? record.cpu_outer : record.cpu_inner;
    cpu_bytes += record.misses * strip.spared(done, placed.layer.banks[strip.projection].rows);
  }
  const int64_t pcie_bytes = record.misses * placed.layer.expert_bytes() - cpu_bytes;
  const double cpu_seconds = cpu_bytes > 0 ? record.cpu_seconds : 0;
  parts_.session.statistics.uploaded_bytes += pcie_bytes;
  step_.cpu.bytes += double(cpu_bytes), step_.cpu.seconds += cpu_seconds;
  step_.pcie.bytes += double(pcie_bytes), step_.pcie.seconds += record.pcie_seconds;
  step_.waited += std::max<double>(cpu_seconds, record.pcie_seconds);
}

void Offloader::end_run() {
  parts_.pool.rest();
  streamer_.settle();
  split_.observe(std::exchange(step_, {}));
  parts_.cache.advance(std::ranges::max(decode_rows_));
  parts_.cache.advance_by_prompt(std::ranges::max(prompt_rows_));
  std::ranges::fill(decode_rows_, 0);
  std::ranges::fill(prompt_rows_, 0);
  server_.rethrow_failure();
  start_promotions();
  if (!parts_.options().adaptive) return;
  for (const ExpertCache::Swap& swap : parts_.cache.begin_swaps()) {
    changed_.insert(swap.outgoing);
    promotions_.push_back({swap, cuda::Event()});
  }
}

}  // namespace spillway::offload
