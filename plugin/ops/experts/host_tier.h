// Chooses where offloaded experts come from, and sizes the host memory that goes with that.
#pragma once

#include "offload/plan.h"
#include "ops/experts/uploader.h"

namespace spillway::ops {

struct HostTier {
  Options::HostSource source;
  int room;               // how many missed experts the host can hold at once
  int64_t mailbox_bytes;  // pinned memory in which workers lay misses out for the GPU, if they do
};

// The part of `pinned_bytes` through which the uploader stages.
int64_t upload_staging_bytes(const Options& options);

// Sets up `store` and `uploader` for the source, or throws the reason why it cannot be had.
HostTier open_host_tier(const Options& options, const offload::Plan& plan, offload::HostStore& store,
                        Uploader& uploader, const Log& log);

const char* name_of(Options::HostSource source);

}  // namespace spillway::ops
