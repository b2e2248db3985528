#pragma once

#include "cpu/worker_pool.h"
#include "cuda/experts/experts.h"
#include "experts/engine/uploader.h"
#include "experts/policy/cache.h"
#include "ops/session.h"

namespace spillway::ops {

// What the pieces of an offloading session share. All of it outlives them.
struct OffloadParts {
  Session& session;
  const offload::Plan& plan;
  offload::HostStore& store;
  Uploader& uploader;
  cpu::WorkerPool& pool;
  offload::ExpertCache& cache;
  std::span<cuda::PlacedLayer> layers;

  const Options& options() const { return session.options(); }
};

}  // namespace spillway::ops
