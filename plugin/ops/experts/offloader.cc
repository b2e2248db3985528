#include "ops/experts/offloader.h"

#include <algorithm>
#include <utility>

namespace spillway::ops {
namespace {

using offload::ExpertCache;

// Promotions share the link with misses, so a change of topic is followed over several steps.
constexpr int kMostPromotions = 32;

}  // namespace

Offloader::Offloader(Parts parts, HostTier tier, std::vector<cpu::Precision> precisions)
    : parts_(parts),
      tier_(tier),
      slot_table_(cuda::allocate_device(parts.cache.size() * sizeof(int), "the slot table")),
      working_(cuda::allocate_device(parts.plan.working_bytes, "session.moe.offload.device_working_bytes")),
      mailbox_(create_mailbox()),
      streamer_(parts.layers, parts.cache, parts.plan, parts.options.prefill_wave_experts, working_.get(),
                parts.uploader, parts.pool),
      server_(parts.store, parts.pool, *parts.layers[0].journal, mailbox_, std::move(precisions)),
      split_(parts.options.cpu_execution, parts.uploader.exposed()) {
  std::vector<int> slots(parts.cache.size());
  for (int entry = 0; entry < parts.cache.size(); ++entry) slots[entry] = parts.cache.slot(entry);
  cuda::copy(slot_table_.get(), slots.data(), slots.size() * sizeof(int), parts.uploader.stream());
  cuda::synchronize(parts.uploader.stream());
  for (cuda::PlacedLayer& placed : parts.layers) {
    placed.slot_of_expert = reinterpret_cast<int*>(slot_table_.get()) + parts.cache.entry(placed.index, 0);
  }
}

cuda::Mailbox Offloader::create_mailbox() {
  int64_t width = 0, inner = 0;
  for (const cuda::PlacedLayer& placed : parts_.layers) {
    width = std::max<int64_t>(width, placed.layer.width());
    inner = std::max<int64_t>(inner, placed.layer.inner());
  }
  const auto pin = [&](int64_t bytes) {
    return pinned_.emplace_back(cuda::allocate_pinned(bytes, "misses")).get();
  };
  const auto floats = [&](int64_t count) { return reinterpret_cast<float*>(pin(count * sizeof(float))); };
  const int routes = cuda::kFewRows * parts_.plan.top_k;
  return {floats(cuda::kFewRows * width), floats(routes * inner), floats(routes * width),
          tier_.mailbox_bytes > 0 ? pin(tier_.mailbox_bytes) : nullptr};
}

int Offloader::step_rows(int layer) const {
  const cuda::PlacedLayer& placed = parts_.layers[layer];
  const int64_t bytes = mailbox_.slots ? tier_.mailbox_bytes : parts_.plan.working_bytes;
  const int64_t room = std::min<int64_t>(tier_.room, bytes / placed.layout.bytes);
  if (room >= placed.layer.experts) return cuda::kFewRows;
  return static_cast<int>(std::min<int64_t>(cuda::kFewRows, room / placed.layer.routing.top_k));
}

void Offloader::run_step(int layer, const ExpertCall& call, const cuda::Workspace& workspace,
                         cuda::Stream stream, cuda::Fault* fault) {
  streamer_.settle();
  cuda::MissPath path{{}, mailbox_, working_.get(), parts_.options.doorbell_deadline_ms, fault};
  if (parts_.uploader.exposed()) {
    for (const Strip& strip : parts_.layers[layer].layout) {
      path.host_codes[strip.projection] =
          cuda::device_address(parts_.store.codes(layer, strip.projection, 0));
    }
  }
  cuda::run_step(parts_.layers[layer], &path, call, workspace, true, stream);
}

std::span<const int> Offloader::run_batch(int layer, const ExpertCall& call, const cuda::Workspace& workspace,
                                          cuda::Stream stream) {
  const std::span<const int> counts = streamer_.run(layer, call, workspace, stream);
  for (int expert = 0; expert < std::ssize(counts); ++expert) {
    parts_.cache.use_in_prompt(parts_.cache.entry(layer, expert), counts[expert], call.rows);
  }
  step_tokens_ = std::max(step_tokens_, call.rows);
  return counts;
}

void Offloader::begin_run(cuda::Stream stream) {
  for (; started_ > 0 && promotions_.front().copied.done(); promotions_.pop_front(), --started_) {
    const ExpertCache::Swap& swap = promotions_.front().swap;
    parts_.cache.finish_swap(swap);
    changes_.push_back({swap.incoming, swap.slot});
    ++parts_.statistics.promotions;
  }
  cuda::prepare_run(reinterpret_cast<int*>(slot_table_.get()), changes_, parts_.layers[0].device_journal,
                    split_.cpu_share(), stream);
  changes_.clear();
  if (split_.cpu_share() > 0 || !parts_.uploader.exposed()) parts_.pool.wake();
}

void Offloader::start_promotions() {
  for (; started_ < promotions_.size(); ++started_) {
    Promotion& promotion = promotions_[started_];
    const int layer = parts_.cache.layer_of(promotion.swap.incoming);
    const cuda::PlacedLayer& placed = parts_.layers[layer];
    parts_.uploader.upload(layer, parts_.cache.expert_of(promotion.swap.incoming),
                           placed.slots + promotion.swap.slot * placed.layout.bytes, nullptr);
    promotion.copied.record(parts_.uploader.stream());
  }
}

void Offloader::observe(const cuda::Record& record) {
  const ExpertLayer& layer = parts_.layers[record.layer].layer;
  for (int route = 0; route < record.routes; ++route)
    parts_.cache.use(parts_.cache.entry(record.layer, record.expert[route]));
  step_tokens_ = std::max(step_tokens_, record.routes / layer.routing.top_k);
  if (record.misses == 0) return;

  int64_t cpu_bytes = 0;
  for (const Strip& strip : parts_.layers[record.layer].layout) {
    cpu_bytes +=
        record.misses * strip.row_bytes * (strip.projection == kDown ? record.cpu_outer : record.cpu_inner);
  }
  const int64_t pcie_bytes = record.misses * layer.expert_bytes() - cpu_bytes;
  const double cpu_seconds = cpu_bytes > 0 ? record.cpu_seconds : 0;
  parts_.statistics.uploaded_bytes += pcie_bytes;
  step_.cpu.bytes += double(cpu_bytes), step_.cpu.seconds += cpu_seconds;
  step_.pcie.bytes += double(pcie_bytes), step_.pcie.seconds += record.pcie_seconds;
  step_.waited += std::max<double>(cpu_seconds, record.pcie_seconds);
}

void Offloader::end_run() {
  parts_.pool.rest();
  streamer_.settle();
  split_.observe(std::exchange(step_, {}));
  parts_.cache.advance(std::exchange(step_tokens_, 0));
  server_.rethrow_failure();
  start_promotions();
  const int most = parts_.options.adaptive ? kMostPromotions - static_cast<int>(promotions_.size()) : 0;
  for (const ExpertCache::Swap& swap : parts_.cache.begin_swaps(most)) {
    changes_.push_back({swap.outgoing, ExpertCache::kAbsent});
    promotions_.push_back({swap, {}});
  }
}

}  // namespace spillway::ops
