#include "ops/experts/host_tier.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/experts/journal.h"

namespace spillway::ops {
namespace {

using HostSource = Options::HostSource;

constexpr int64_t kDefaultPinnedBytes = 64 << 20, kLeastPinnedBytes = 64 << 10;

int64_t start_reads(const Options& options, const offload::Plan& plan, offload::HostStore& store) {
  const int64_t bytes =
      options.host_expert_bytes.value_or(std::max(plan.row_bytes, os::available_memory() / 2));
  const int64_t slots = std::min<int64_t>(bytes, 2 * plan.expert_bytes) / plan.largest_slot;
  require(slots >= plan.top_k, "session.moe.offload.host_expert_bytes is ", bytes,
          ", but one row's experts take ", plan.top_k * plan.largest_slot);
  store.use_reads(narrow<int>(slots, "the number of cached experts"), plan.largest_slot);
  return slots;
}

}  // namespace

int64_t upload_staging_bytes(const Options& options) {
  const int64_t pinned = options.pinned_bytes.value_or(kDefaultPinnedBytes);
  require(pinned >= kLeastPinnedBytes, "session.moe.offload.pinned_bytes is ", pinned,
          ", below the least of ", kLeastPinnedBytes);
  return std::min(pinned, kDefaultPinnedBytes) / 4;
}

HostTier open_host_tier(const Options& options, const offload::Plan& plan, offload::HostStore& store,
                        Uploader& uploader, const Log& log) {
  const bool in_files =
      std::ranges::all_of(store.tensors(), [](const auto& tensor) { return tensor.file != nullptr; });
  const bool bounded = options.host_expert_bytes && *options.host_expert_bytes < plan.expert_bytes;
  const bool short_of_memory =
      !options.host_expert_bytes && plan.expert_bytes > os::available_memory() / 10 * 9;
  HostTier tier{options.host_source.value_or(
                    bounded || (short_of_memory && in_files) ? HostSource::read : HostSource::registered),
                cuda::kMaxRoutes, 0};
  require(!bounded || tier.source == HostSource::read, "session.moe.offload.host_expert_bytes is below the ",
          plan.expert_bytes, " bytes of experts, which needs ep.spillway.host_source to be auto or read");

  if (tier.source == HostSource::read) {
    require(in_files,
            "experts can only be read on demand (session.moe.offload.host_expert_bytes, "
            "ep.spillway.host_source) from external data files, and this model holds some in memory");
    tier.room = static_cast<int>(std::min<int64_t>(tier.room, start_reads(options, plan, store)));
  } else if (tier.source == HostSource::registered) {
    try {
      uploader.expose();
    } catch (const Error& error) {
      if (options.host_source) throw;
      log(Severity::warning,
          concat(error.what(), "; experts will pass through staging memory, which is slower"));
      tier.source = HostSource::staged;
    }
  }

  if (tier.source != HostSource::registered && options.cpu_execution == false) {
    const int64_t staging = upload_staging_bytes(options);
    tier.mailbox_bytes =
        options.pinned_bytes.value_or(std::max(kDefaultPinnedBytes, staging + plan.row_bytes)) - staging;
    require(tier.mailbox_bytes >= plan.row_bytes, "session.moe.offload.pinned_bytes leaves ",
            tier.mailbox_bytes, " bytes for staging misses, but one row's experts take ", plan.row_bytes);
    tier.mailbox_bytes = std::min(tier.mailbox_bytes, plan.working_bytes);
  }
  return tier;
}

const char* name_of(HostSource source) {
  return source == HostSource::registered ? "registered" : source == HostSource::staged ? "staged" : "read";
}

}  // namespace spillway::ops
