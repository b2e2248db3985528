#pragma once

#include "cpu/worker_pool.h"
#include "cuda/experts/experts.h"
#include "experts/engine/device_cache.h"
#include "experts/engine/host_tier.h"
#include "experts/engine/source.h"

namespace spillway::offload {

// What the pieces of an offloading session share. All of it outlives them.
struct OffloadParts {
  SessionParts session;
  const Plan& plan;
  HostStore& store;
  Uploader& uploader;
  cpu::WorkerPool& pool;
  ExpertCache& cache;
  DeviceCache& memory;
  HostTier& tier;
  std::span<cuda::PlacedLayer> layers;

  const Options& options() const { return session.options; }
};

}  // namespace spillway::offload
