// The host's side of the doorbell. A kernel waits from ring to answer, so nothing here calls CUDA.
#pragma once

#include "cpu/experts.h"
#include "cpu/worker_pool.h"
#include "cuda/experts/journal.h"
#include "experts/policy/host_cache.h"
#include "experts/policy/statistics.h"

namespace spillway::offload {

class MissServer {
 public:
  // Polls on a thread of `pool`, which this stops when it goes. `precisions` has an entry a layer.
  MissServer(const HostStore& store, HostCache& cache, cpu::WorkerPool& pool, Statistics& statistics,
             cuda::Doorbell& doorbell, cuda::Mailbox mailbox, std::vector<cpu::Precision> precisions);
  ~MissServer();

  // Runs other work where the doorbell's runs, so that the caller can stop waiting for it. `post` needs
  // `idle`.
  bool idle() const { return !posted_.load(std::memory_order_acquire); }
  void post(std::function<void()> job);
  bool await_idle(std::chrono::milliseconds deadline) const;  // not counting time in a stopped process

  cpu::Precision precision(int layer) const { return precisions_[layer]; }

  // A request or job that fails is finished all the same. This throws its error, once.
  void rethrow_failure();

 private:
  void beat(std::stop_token stop);
  bool poll();
  void attempt(const std::function<void()>& work);
  void serve(const cuda::Record& record);
  void list_misses(const cuda::Record& record, bool unreachable);
  HostCache::Acquired acquire(int layer);
  void compute(const cuda::Record& record, int inner_rows, int outer_rows);
  void pass_on(const cuda::Record& record);

  const HostStore& store_;
  HostCache& cache_;
  cpu::WorkerPool& pool_;
  Statistics& statistics_;
  cuda::Doorbell& doorbell_;
  const cuda::Mailbox mailbox_;
  const std::vector<cpu::Precision> precisions_;
  uint64_t served_ = 0;
  // Of the misses that are being served. The routes are sorted by miss.
  std::vector<int> routes_, experts_;
  std::vector<cpu::ExpertTask> tasks_;
  std::function<void()> job_;
  std::atomic<bool> posted_ = false;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::jthread heart_;
};

}  // namespace spillway::offload
