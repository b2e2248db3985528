#include "cpu/worker_pool.h"

namespace spillway::cpu {
namespace {

// Covers the host's work between two decode steps, since waking from sleep costs as much as a layer's misses.
constexpr std::chrono::milliseconds kLinger{3};

// One turn of a spin loop. Now and then it offers the core to others, in case there are too few; says when.
bool relax(unsigned& turns) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` takes no time on a core with one thread
#endif
  if (++turns % 512 != 0) return false;
  std::this_thread::yield();
  return true;
}

}  // namespace

WorkerPool::WorkerPool(int threads) : thread_count_(threads) {
  try {
    for (int i = 1; i < threads; ++i) add_poller([this] { return take_work(); });
  } catch (...) {
    stop();
    throw;
  }
}

WorkerPool::~WorkerPool() { stop(); }

void WorkerPool::add_poller(std::function<bool()> poll) {
  threads_.emplace_back([this, poll = std::move(poll)] {
    const auto wanted = [&] { return stopping_ || Clock::now() < awake_until_.load(); };
    for (unsigned turns = 0; !stopping_;) {
      if (poll() || !relax(turns) || wanted()) continue;
      std::unique_lock lock(sleep_mutex_);
      alarm_.wait(lock, wanted);
    }
  });
}

void WorkerPool::wake() {
  {
    const std::lock_guard lock(sleep_mutex_);
    awake_until_ = Clock::time_point::max();
  }
  alarm_.notify_all();
}

void WorkerPool::rest() {
  if (awake_until_.load() == Clock::time_point::max()) awake_until_ = Clock::now() + kLinger;
}

void WorkerPool::stop() {
  stopping_ = true;
  wake();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

bool WorkerPool::take_work() {
  int64_t done = 0;
  while (unclaimed_.load(std::memory_order_relaxed) > 0) {
    // A claimed index keeps its loop open, so the loop's description can be read after the claim.
    const int64_t left = unclaimed_.fetch_sub(1, std::memory_order_acquire);
    if (left <= 0) break;
    task_(state_, count_ - left);
    ++done;
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
  return done > 0;
}

void WorkerPool::run(int64_t count, Task task, const void* state) {
  const std::unique_lock lock(loop_mutex_, std::try_to_lock);
  if (!lock) {
    for (int64_t i = 0; i < count; ++i) task(state, i);
    return;
  }
  task_ = task, state_ = state, count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_.store(count, std::memory_order_release);
  take_work();
  for (unsigned turns = 0; unfinished_.load(std::memory_order_acquire) > 0;) relax(turns);
}

}  // namespace spillway::cpu
