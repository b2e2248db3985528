// Threads for loops that last microseconds. They spin while a step runs and sleep when idle.
//
// A loop is shared by work stealing. Each thread is dealt a run of neighbouring indices and takes them from
// the front, so it reads memory in order and competes with nobody. Then it takes from the back of the
// others'.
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
  int64_t least_work() const override { return 1 << 13; }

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

  // The indices that are left of one thread's run.
  struct alignas(8) Indices {
    int32_t begin, end;
  };
  struct alignas(128) Share {
    std::atomic<Indices> left{};
  };

  void run(int64_t count, Task task, const void* state) override;
  int run_share(int owner, bool from_front);
  bool take_work(int thread);

  const int thread_count_;
  std::vector<Share> shares_;  // the first is the caller's
  std::vector<std::thread> threads_;

  alignas(128) std::mutex loop_mutex_;  // held by the caller whose loop the workers share
  Task task_ = nullptr;
  const void* state_ = nullptr;
  alignas(128) std::atomic<int64_t> unfinished_ = 0;

  alignas(128) std::atomic<bool> stopping_ = false;
  alignas(128) std::atomic<Clock::time_point> awake_until_{};
  std::mutex sleep_mutex_;
  std::condition_variable alarm_;
};

}  // namespace spillway::cpu
