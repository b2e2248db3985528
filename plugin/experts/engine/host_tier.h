// Chooses where offloaded experts come from, and sizes the host memory that goes with that.
#pragma once

#include "experts/engine/uploader.h"
#include "experts/policy/plan.h"
#include "experts/policy/read_ahead.h"

namespace spillway::offload {

// The part of `pinned_bytes` through which the uploader stages.
int64_t upload_staging_bytes(const Options& options);

class HostTier {
 public:
  // Sets up `store` and `uploader` for the source, or throws the reason why it cannot be had.
  HostTier(const Options& options, const Plan& plan, HostStore& store, Uploader& uploader, Log log);

  // Registering files reads all of them. So if they are still on disk, the session starts with staging, reads
  // ahead from its first run on, and registers before a later one. Says whether that has just happened.
  bool upgrade();

  const char* source_name() const;
  int room() const { return room_; }  // how many missed experts the host can hold at once
  // Pinned memory in which workers lay misses out for the GPU; 0 if they never do.
  int64_t mailbox_bytes() const { return mailbox_bytes_; }

 private:
  void try_to_register();
  void start_reads(const Options& options, const Plan& plan);

  HostStore& store_;
  Uploader& uploader_;
  Log log_;
  Options::HostSource source_ = Options::HostSource::staged;
  bool will_register_ = false;
  std::optional<ReadAhead> read_ahead_;
  int room_;
  int64_t mailbox_bytes_ = 0;
};

}  // namespace spillway::offload
