#include "experts/engine/host_tier.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/runtime/card.h"
#include "experts/policy/read_ahead.h"

namespace spillway::offload {
namespace {

using HostSource = Options::HostSource;

constexpr int64_t kDefaultPinnedBytes = 64 << 20, kLeastPinnedBytes = 64 << 10;

// What an automatic size may take. The rest is for the system, the program and its prefix cache.
int64_t spare_memory() {
  const int64_t available = os::available_memory();
  return available - std::min(available / 2, std::max<int64_t>(available / 8, int64_t{3} << 29));
}

int64_t mailbox_bytes_for(const Options& options, const Plan& plan) {
  const int64_t staging = upload_staging_bytes(options);
  const int64_t bytes =
      options.pinned_bytes.value_or(std::max(kDefaultPinnedBytes, staging + plan.row_bytes)) - staging;
  require(bytes >= plan.row_bytes, "session.moe.offload.pinned_bytes leaves ", bytes,
          " bytes for staging misses, but one row's experts take ", plan.row_bytes);
  return std::min({bytes, plan.working_bytes, std::max(kDefaultPinnedBytes, plan.row_bytes)});
}

}  // namespace

int64_t upload_staging_bytes(const Options& options) {
  const int64_t pinned = options.pinned_bytes.value_or(kDefaultPinnedBytes);
  require(pinned >= kLeastPinnedBytes, "session.moe.offload.pinned_bytes is ", pinned,
          ", below the least of ", kLeastPinnedBytes);
  return std::min(pinned, kDefaultPinnedBytes) / 4;
}

HostTier::HostTier(const Options& options, const Plan& plan, HostStore& store, Uploader& uploader,
                   const Log& log)
    : options_(options), plan_(plan), store_(store), uploader_(uploader), log_(log), cache_(store) {
  if (must_read()) {
    start_reads();
  } else if (options.host_source == HostSource::registered) {
    all_.emplace(store);
  } else if (!options.host_source && store.is_in_files() && !is_cached(store.tensors())) {
    will_pin_ = true;
  } else {
    use(pin({}));
  }
  if (!all_ && options.cpu_execution == false) mailbox_bytes_ = mailbox_bytes_for(options, plan);
}

HostTier::~HostTier() { uploader_.drain(); }

bool HostTier::must_read() const {
  const std::optional<int64_t>& bound = options_.host_expert_bytes;
  const bool bounded = bound && *bound < plan_.expert_bytes;
  require(!bounded || options_.host_source.value_or(HostSource::read) == HostSource::read,
          "session.moe.offload.host_expert_bytes is below the ", plan_.expert_bytes,
          " bytes of experts, which needs ep.spillway.host_source to be auto or read");
  if (options_.host_source) return options_.host_source == HostSource::read;
  if (bound) return bounded;
  return store_.is_in_files() &&
         (cuda::card().unified || plan_.expert_bytes > os::available_memory() / 10 * 9);
}

// Those that are not on the device, and room for the ones on their way to and from it.
int64_t HostTier::lacking_bytes() const {
  const int64_t lent = plan_.lends ? plan_.working_bytes : 0;
  const int64_t passing = std::max(plan_.expert_bytes / 16, 4 * plan_.row_bytes);
  return std::min(plan_.expert_bytes, plan_.expert_bytes - plan_.cache_bytes + lent + passing);
}

int64_t HostTier::most_pinned() const {
  if (!options_.pinned_bytes) return options_.host_source == HostSource::staged ? 0 : INT64_MAX;
  const int64_t mailbox = options_.cpu_execution == false ? mailbox_bytes_for(options_, plan_) : 0;
  return *options_.pinned_bytes - upload_staging_bytes(options_) - mailbox;
}

void HostTier::start_reads() {
  require(store_.is_in_files(),
          "experts can only be read on demand (session.moe.offload.host_expert_bytes, "
          "ep.spillway.host_source) from external data files, and this model holds some in memory");
  require(options_.allow_file_backing, "the ", plan_.expert_bytes,
          " bytes of experts must be read on demand, which session.moe.offload.allow_file_backing forbids");
  const int64_t least = plan_.top_k * plan_.largest_slot;
  // Unified memory is better spent on the device's cache.
  const int64_t spare = cuda::card().unified ? 8 * least : spare_memory();
  const int64_t bytes =
      options_.host_expert_bytes.value_or(std::max(least, std::min(spare, lacking_bytes())));
  require(bytes >= least, "session.moe.offload.host_expert_bytes is ", bytes, ", but one row's experts take ",
          least);
  store_.use_reads();
  slots_.emplace(plan_pools(plan_, bytes), most_pinned(), true);
  cache_.set_pools(slots_->pools());
}

HostTier::Pinned HostTier::pin(const std::stop_token& stop) const {
  Pinned pinned;
  try {
    if (options_.host_source != HostSource::staged) pinned.all.emplace(store_, stop);
  } catch (const Error& error) {
    pinned.refusal = error.what();
  }
  // Slots are copies, so they take only what the mapping leaves of the memory.
  if (!pinned.all && most_pinned() > 0 && !stop.stop_requested()) {
    const int64_t bytes = std::min({lacking_bytes(), most_pinned(), spare_memory() / 3 * 2});
    pinned.slots.emplace(plan_pools(plan_, bytes), bytes, false);
  }
  return pinned;
}

void HostTier::use(Pinned pinned) {
  all_ = std::move(pinned.all);
  slots_ = std::move(pinned.slots);
  if (slots_) cache_.set_pools(slots_->pools());
  if (!pinned.refusal.empty())
    log_(Severity::warning, concat(pinned.refusal, "; misses will be slower, with host source ", describe()));
}

bool HostTier::upgrade() {
  if (!will_pin_) return false;
  if (!pinner_.joinable()) {
    std::packaged_task task([this, device = cuda::current_device()](std::stop_token stop) {
      read_ahead(store_.tensors(), stop);
      const cuda::DeviceScope scope(device);
      return pin(stop);
    });
    pinned_ = task.get_future();
    pinner_ = std::jthread(std::move(task));
  }
  if (pinned_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  will_pin_ = false;
  try {
    use(pinned_.get());
  } catch (const Error& error) {  // the mapping serves as before
    log_(Severity::warning, error.what());
  }
  log_(Severity::info, concat("the experts have been read; the host source is now ", describe()));
  return true;
}

std::string HostTier::describe() const {
  const std::string name = all_ ? "registered" : store_.uses_reads() ? "read" : "staged";
  if (!slots_) return name;
  return concat(name, " (", slots_->bytes() >> 20, " MiB of slots, ", slots_->pinned_bytes() >> 20,
                " pinned)");
}

std::optional<cuda::HostAddresses> HostTier::locate(int entry, int layer, int expert) const {
  const HostCache::Slot* const slot = all_ ? nullptr : cache_.exposed(entry);
  if (!all_ && !slot) return std::nullopt;
  cuda::HostAddresses found{};
  std::ranges::transform(store_.layout(layer), found.strips, [&](const Strip& strip) {
    return slot ? slot->on_device + strip.offset : all_->on_device(store_.strip_of(layer, strip, expert));
  });
  return found;
}

void HostTier::upload(int entry, int layer, int expert, uint8_t* slot, Parallel* parallel) {
  if (all_) return uploader_.send(layer, expert, nullptr, slot);
  if (const HostCache::Slot* pinned = cache_.exposed(entry))
    return uploader_.send(layer, expert, pinned->bytes, slot);
  uploader_.flush();  // nothing may be left in the batch if a read fails
  const HostCache::Hold copy = cache_.find(layer, expert, parallel);
  uploader_.stage(layer, expert, copy ? copy->bytes : nullptr, slot, parallel);
}

HostCache::Hold HostTier::upload_in_background(int entry, int layer, int expert, uint8_t* slot) {
  HostCache::Hold pinned = all_ ? nullptr : cache_.hold_exposed(entry);
  if (all_ || pinned) {
    uploader_.send(layer, expert, pinned ? pinned->bytes : nullptr, slot);
  } else {
    const HostCache::Hold copy = cache_.find(layer, expert, nullptr);
    uploader_.stage(layer, expert, copy ? copy->bytes : nullptr, slot, nullptr);
  }
  return pinned;
}

}  // namespace spillway::offload
