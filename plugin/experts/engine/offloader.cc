#include "experts/engine/offloader.h"

#include <algorithm>
#include <utility>

#include "cuda/runtime/card.h"

namespace spillway::offload {
namespace {

constexpr int kWatchdogMilliseconds = 1500;  // a display's allows a kernel 2 s
// Filling the slots that a prompt has borrowed takes about this many steps to pay, and another may follow.
constexpr int kRunsBeforeReturn = 32;
constexpr int kRunsBetweenLooks = 512;  // at what other programs have freed
constexpr int64_t kReturnSlack =
    8 << 20;  // so that the next small allocation does not shrink the cache again

// Sets a flag until the end of its scope.
struct Resizing {
  explicit Resizing(bool& flag) : flag_(flag) { flag_ = true; }
  ~Resizing() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace

Offloader::Offloader(const OffloadParts& parts, std::vector<cpu::Precision> precisions)
    : parts_(parts),
      has_watchdog_(cuda::card().has_watchdog),
      shares_core_(parts.pool.threads() >= os::usable_cores()),
      promoter_(parts),
      doorbell_(new (pin(sizeof(cuda::Doorbell))) cuda::Doorbell{}),
      mailbox_(create_mailbox()),
      server_(parts.store, parts.tier.cache(), parts.pool, parts.session.statistics, *doorbell_, mailbox_,
              std::move(precisions)),
      streamer_(parts, server_,
                [this](int layer, int expert, const uint8_t* passing, cuda::Stream stream) {
                  if (!warm_up_ && parts_.options().adaptive) promoter_.admit(layer, expert, passing, stream);
                }),
      split_(parts.options().cpu_execution),
      decode_rows_(parts.layers.size()),
      prompt_rows_(parts.layers.size()) {
  for (cuda::PlacedLayer& placed : parts.layers) placed.shortcuts = parts.options().shortcuts;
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
          parts_.tier.mailbox_bytes() > 0 ? pin(parts_.tier.mailbox_bytes()) : nullptr};
}

int Offloader::step_rows(int layer) const {
  const cuda::PlacedLayer& placed = parts_.layers[layer];
  const int64_t bytes = mailbox_.slots ? parts_.tier.mailbox_bytes() : parts_.plan.working_bytes;
  const int64_t room = std::min<int64_t>(parts_.tier.cache().room(layer), bytes / placed.layout.bytes);
  const int most = cuda::most_step_rows(placed.layer);
  if (room >= placed.layer.experts) return most;
  return static_cast<int>(std::min<int64_t>(most, room / placed.layer.routing.top_k));
}

void Offloader::run_step(int layer, const ExpertCall& call, const cuda::Workspace& workspace,
                         cuda::Stream stream, cuda::Fault* fault) {
  const cuda::PlacedLayer& placed = parts_.layers[layer];
  streamer_.settle();
  const int most_misses = std::min(call.rows * placed.layer.routing.top_k, placed.layer.experts);
  parts_.memory.hold_for_step(most_misses * placed.layout.bytes);
  if (promoter_.has_news()) update_device(stream);  // from a batch of this run
  const int deadline = parts_.options().doorbell_deadline_ms;
  const cuda::MissPath path{
      .on_host = promoter_.host_addresses(layer),
      .doorbell = doorbell_,
      .mailbox = mailbox_,
      .staging = parts_.memory.working(),
      .deadline_ms = has_watchdog_ ? std::min(deadline, kWatchdogMilliseconds) : deadline,
      .outlasts_stops = !has_watchdog_,
      .fault = fault,
      .side = &hits_stream_};
  cuda::run_step(placed, &path, call, workspace, true, stream);
}

void Offloader::run_batch(int layer, const ExpertCall& call, int prompt_rows, cuda::Stream stream,
                          const std::function<void(int)>& check) {
  parts_.memory.hold_for_prompt();
  runs_since_prompt_ = 0;
  streamer_.run(layer, call, stream, [&](std::span<const int> counts) {
    for (int expert = 0; expert < std::ssize(counts); ++expert) {
      if (counts[expert] > 0) check(expert);
      if (!warm_up_)
        parts_.cache.use_in_prompt(parts_.cache.entry(layer, expert), counts[expert], prompt_rows);
    }
  });
  if (!warm_up_) prompt_rows_[layer] += call.rows;
}

void Offloader::update_device(cuda::Stream stream) {
  const float whole_cost =
      parts_.store.uses_reads() ? 3 : 1;  // a read takes the CPU longer than computing does
  promoter_.tell_device({split_.cpu_share(), split_.patience(), whole_cost, float(split_.link_rate()),
                         mailbox_.slots != nullptr},
                        stream);
}

void Offloader::begin_run(cuda::Stream stream, RunEntries entries) {
  warm_up_ = entries.warm_up;
  if (entries.new_turn && !warm_up_) parts_.cache.begin_turn();
  if (split_.cpu_share() > 0 || !parts_.tier.is_all_pinned()) parts_.pool.wake();
  promoter_.begin_run();
  update_device(stream);
  if (parts_.plan.lends) table_updated_.record(stream);
}

void Offloader::await(cuda::Stream stream) {
  if (!shares_core_) return;
  run_ended_.record(stream);
  run_ended_.wait();
}

// A stream that is being captured runs nothing, but for the update of the table that came before.
void Offloader::lend(int64_t bytes, std::optional<cuda::Stream> run) {
  const int64_t lacking = is_resizing_ ? 0 : bytes - parts_.memory.room();
  if (lacking <= 0) return;
  if (run) cuda::is_capturing(*run) ? table_updated_.wait() : cuda::synchronize(*run);
  const Resizing resizing(is_resizing_);
  promoter_.resize(parts_.memory.slots_with(-lacking));
  update_device(parts_.uploader.stream());
  cuda::synchronize(parts_.uploader.stream());
}

// The cache grows again, into what prompts have left and whatever else has been freed.
void Offloader::take_back() {
  ++runs_since_prompt_;
  if (parts_.memory.is_whole() || runs_since_prompt_ < kRunsBeforeReturn) return;
  const bool had_prompts = parts_.memory.has_prompts();
  if (had_prompts) {
    parts_.memory.end_prompts();
    parts_.session.trim();
  }
  const int64_t before = std::exchange(used_at_last_look_, parts_.session.budget->used());
  if (!had_prompts && used_at_last_look_ >= before && runs_since_prompt_ % kRunsBetweenLooks != 0) return;
  const Resizing resizing(is_resizing_);
  try {
    if (const int64_t room = parts_.memory.room() - kReturnSlack; room > 0)
      promoter_.resize(parts_.memory.slots_with(room));
  } catch (const Error&) {  // another program was quicker
  }
  used_at_last_look_ = parts_.session.budget->used();
}

void Offloader::observe(const cuda::Record& record) {
  if (warm_up_) return;
  const cuda::PlacedLayer& placed = parts_.layers[record.layer];
  for (int route = 0; route < record.routes; ++route)
    parts_.cache.use(parts_.cache.entry(record.layer, record.expert[route]));
  decode_rows_[record.layer] += record.routes / placed.layer.routing.top_k;
  if (record.misses == 0) return;

  const int shared = record.misses - (record.via_mailbox ? 0 : record.unreachable);
  int64_t cpu_bytes = 0;
  for (const Strip& strip : placed.layout) {
    const int done = strip.projection == kDown ? record.cpu_outer : record.cpu_inner;
    cpu_bytes += shared * strip.spared(done, placed.layer.banks[strip.projection].rows);
  }
  const int64_t pcie_bytes = shared * placed.layer.expert_bytes() - cpu_bytes;
  parts_.session.statistics.uploaded_bytes += pcie_bytes;
  if (record.unreachable > 0) return;  // its times may include reads
  const double cpu_seconds = cpu_bytes > 0 ? record.cpu_seconds : 0;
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
  if (parts_.plan.lends) take_back();
  promoter_.end_run(split_.link_rate());
  server_.rethrow_failure();
}

}  // namespace spillway::offload
