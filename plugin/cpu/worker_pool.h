// The threads that serve a GPU's missed experts. They spin while a step runs and sleep when idle.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/parallel.h"

namespace spillway::cpu {

class WorkerPool final : public Parallel {
 public:
  // `threads` counts the one that calls `for_each`.
  explicit WorkerPool(int threads);
  ~WorkerPool();

  int threads() const override { return thread_count_; }

  // Workers spin from `wake` until shortly after `rest`. A loop is right without them, only slower.
  void wake();
  void rest();

  // Adds a thread that, while the pool is awake, calls `poll` again and again. `poll` says whether it found
  // work, and may call `for_each`.
  void add_poller(std::function<bool()> poll);

  // Ends every thread. The owner of a poller calls this before what it polls goes away.
  void stop();

 private:
  using Clock = std::chrono::steady_clock;

  void run(int64_t count, Task task, const void* state) override;
  bool take_work();

  const int thread_count_;
  std::vector<std::thread> threads_;

  std::mutex loop_mutex_;  // held by the caller whose loop the workers share
  Task task_ = nullptr;
  const void* state_ = nullptr;
  int64_t count_ = 0;
  alignas(128) std::atomic<int64_t> unclaimed_ = 0;
  alignas(128) std::atomic<int64_t> unfinished_ = 0;

  alignas(128) std::atomic<Clock::time_point> awake_until_{};
  std::atomic<bool> stopping_ = false;
  std::mutex sleep_mutex_;
  std::condition_variable alarm_;
};

}  // namespace spillway::cpu
