#include "experts/engine/host_tier.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/experts/journal.h"

namespace spillway::offload {
namespace {

using HostSource = Options::HostSource;

constexpr int64_t kDefaultPinnedBytes = 64 << 20, kLeastPinnedBytes = 64 << 10;

int64_t mailbox_bytes_for(const Options& options, const Plan& plan) {
  const int64_t staging = upload_staging_bytes(options);
  const int64_t bytes =
      options.pinned_bytes.value_or(std::max(kDefaultPinnedBytes, staging + plan.row_bytes)) - staging;
  require(bytes >= plan.row_bytes, "session.moe.offload.pinned_bytes leaves ", bytes,
          " bytes for staging misses, but one row's experts take ", plan.row_bytes);
  return std::min(bytes, plan.working_bytes);
}

}  // namespace

int64_t upload_staging_bytes(const Options& options) {
  const int64_t pinned = options.pinned_bytes.value_or(kDefaultPinnedBytes);
  require(pinned >= kLeastPinnedBytes, "session.moe.offload.pinned_bytes is ", pinned,
          ", below the least of ", kLeastPinnedBytes);
  return std::min(pinned, kDefaultPinnedBytes) / 4;
}

HostTier::HostTier(const Options& options, const Plan& plan, HostStore& store, Uploader& uploader, Log log)
    : store_(store), uploader_(uploader), log_(std::move(log)), room_(cuda::kMaxRoutes) {
  const bool in_files =
      std::ranges::all_of(store.tensors(), [](const auto& tensor) { return tensor.file != nullptr; });
  const bool bounded = options.host_expert_bytes && *options.host_expert_bytes < plan.expert_bytes;
  const bool short_of_memory =
      !options.host_expert_bytes && plan.expert_bytes > os::available_memory() / 10 * 9;
  require(!bounded || options.host_source.value_or(HostSource::read) == HostSource::read,
          "session.moe.offload.host_expert_bytes is below the ", plan.expert_bytes,
          " bytes of experts, which needs ep.spillway.host_source to be auto or read");

  if (options.host_source ? options.host_source == HostSource::read
                          : bounded || (short_of_memory && in_files)) {
    require(in_files,
            "experts can only be read on demand (session.moe.offload.host_expert_bytes, "
            "ep.spillway.host_source) from external data files, and this model holds some in memory");
    require(options.allow_file_backing, "the ", plan.expert_bytes,
            " bytes of experts must be read on demand, which session.moe.offload.allow_file_backing forbids");
    start_reads(options, plan);
  } else if (options.host_source == HostSource::registered) {
    uploader.expose();
    source_ = HostSource::registered;
  } else if (!options.host_source) {
    will_register_ = in_files && !is_cached(store.tensors());
    if (!will_register_) try_to_register();
  }
  if (source_ != HostSource::registered && options.cpu_execution == false)
    mailbox_bytes_ = mailbox_bytes_for(options, plan);
}

void HostTier::start_reads(const Options& options, const Plan& plan) {
  const int64_t least = plan.top_k * plan.largest_slot;
  const int64_t bytes = options.host_expert_bytes.value_or(std::max(least, os::available_memory() / 2));
  require(bytes >= least, "session.moe.offload.host_expert_bytes is ", bytes, ", but one row's experts take ",
          least);
  const int64_t experts = std::ssize(plan.layers) * kMaxExperts;
  const int slots = narrow<int>(std::min(experts, bytes / plan.largest_slot), "the number of cached experts");
  store_.use_reads(slots, plan.largest_slot);
  room_ = std::min(room_, slots);
  source_ = HostSource::read;
}

void HostTier::try_to_register() {
  try {
    uploader_.expose();
    source_ = HostSource::registered;
  } catch (const Error& error) {
    log_(Severity::warning,
         concat(error.what(), "; experts will pass through staging memory, which is slower"));
  }
}

bool HostTier::upgrade() {
  if (!will_register_) return false;
  if (!read_ahead_) read_ahead_.emplace(store_.tensors());
  if (!read_ahead_->done()) return false;
  will_register_ = false;
  try_to_register();
  log_(Severity::info, concat("the experts have been read; the host source is now ", source_name()));
  return uploader_.exposed();
}

const char* HostTier::source_name() const {
  return source_ == HostSource::registered ? "registered" : source_ == HostSource::staged ? "staged" : "read";
}

}  // namespace spillway::offload
