#include "cpu/worker_pool.h"

#include "base/common.h"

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

WorkerPool::WorkerPool(int threads) : thread_count_(threads), shares_(threads) {
  try {
    for (int i = 1; i < threads; ++i) add_poller([this, i] { return take_work(i); });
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

// Returns how many indices it ran.
int WorkerPool::run_share(int owner, bool from_front) {
  std::atomic<Indices>& share = shares_[owner].left;
  int done = 0;
  for (Indices left = share.load(std::memory_order_relaxed); left.begin < left.end;) {
    Indices rest = left;
    const int index = from_front ? rest.begin++ : --rest.end;
    if (!share.compare_exchange_weak(left, rest, std::memory_order_acquire)) continue;
    // A claimed index keeps its loop open, so the loop's description can be read after the claim.
    task_(state_, index);
    ++done;
    left = rest;
  }
  return done;
}

bool WorkerPool::take_work(int thread) {
  int done = run_share(thread, true);
  if (done == 0 && thread != 0) return false;  // an idle worker watches its own share alone
  for (int i = 1; i < thread_count_; ++i) done += run_share((thread + i) % thread_count_, false);
  unfinished_.fetch_sub(done, std::memory_order_release);
  return true;
}

void WorkerPool::run(int64_t count, Task task, const void* state) {
  const std::unique_lock lock(loop_mutex_, std::try_to_lock);
  if (!lock) {
    for (int64_t i = 0; i < count; ++i) task(state, i);
    return;
  }
  task_ = task, state_ = state;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto start_of = [&](int thread) {
    return static_cast<int32_t>(ceil_div(count * thread, thread_count_));
  };
  for (int thread = 0; thread < thread_count_; ++thread)
    shares_[thread].left.store({start_of(thread), start_of(thread + 1)}, std::memory_order_release);
  take_work(0);
  for (unsigned turns = 0; unfinished_.load(std::memory_order_acquire) > 0;) relax(turns);
}

}  // namespace spillway::cpu
