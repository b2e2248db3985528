#include "experts/engine/miss_server.h"

#include <algorithm>
#include <condition_variable>
#include <utility>

namespace spillway::offload {

MissServer::MissServer(HostStore& store, cpu::WorkerPool& pool, cuda::Doorbell& doorbell,
                       cuda::Mailbox mailbox, std::vector<cpu::Precision> precisions)
    : store_(store),
      pool_(pool),
      doorbell_(doorbell),
      mailbox_(mailbox),
      precisions_(std::move(precisions)),
      heart_([this](std::stop_token stop) { beat(stop); }) {
  pool_.add_poller([this] { return poll(); });
}

MissServer::~MissServer() { pool_.stop(); }

void MissServer::rethrow_failure() {
  const std::lock_guard lock(failure_mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void MissServer::post(std::function<void()> job) {
  job_ = std::move(job);
  posted_.store(true, std::memory_order_release);
  pool_.wake();
}

bool MissServer::await_idle(std::chrono::milliseconds deadline) const {
  using Clock = std::chrono::steady_clock;
  constexpr Clock::duration kLongestGap = std::chrono::milliseconds(cuda::Doorbell::kSilenceMilliseconds);
  Clock::duration waited{};
  for (auto last = Clock::now(); !idle() && waited < deadline; std::this_thread::yield()) {
    const auto now = Clock::now();
    waited += std::min(now - std::exchange(last, now), kLongestGap);
  }
  return idle();
}

void MissServer::beat(std::stop_token stop) {
  constexpr std::chrono::milliseconds kPeriod(cuda::Doorbell::kPulseMilliseconds);
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  while (!sleep.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); }))
    ++std::atomic_ref(doorbell_.pulse);
}

void MissServer::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    const std::lock_guard lock(failure_mutex_);
    failure_ = std::current_exception();
  }
}

bool MissServer::poll() {
  if (!idle()) {
    attempt(job_);
    posted_.store(false, std::memory_order_release);
  }
  const uint64_t rung = std::atomic_ref(doorbell_.rung).load(std::memory_order_acquire);
  if (rung == served_) return false;
  // A copy, as the GPU moves on if we pass its deadline.
  attempt([&] { serve(cuda::Record(*doorbell_.request)); });
  std::atomic_ref(doorbell_.answered).store(served_ = rung);
  return true;
}

void MissServer::serve(const cuda::Record& record) {
  const ExpertLayer& layer = store_.layer(record.layer);
  routes_.clear();
  for (int route = 0; route < record.routes; ++route) {
    if (record.miss[route] >= 0) routes_.push_back(route);
  }
  std::ranges::sort(routes_, {}, [&](int route) { return std::pair(record.miss[route], route); });
  tasks_.clear();
  auto next = routes_.cbegin();
  for (int miss = 0; miss < record.misses; ++miss) {
    const auto first = next;
    while (next != routes_.cend() && record.miss[*next] == miss) ++next;
    const int expert = record.expert[*first];
    if (record.via_mailbox) {
      const int64_t bytes = store_.layout(record.layer).bytes;
      store_.read(record.layer, expert, 0, bytes, mailbox_.slots + miss * bytes, &pool_);
    } else {
      tasks_.push_back({expert, store_.acquire(record.layer, expert, pool_), {first, next}});
    }
  }
  if (record.via_mailbox) return;

  const cpu::Precision precision = precisions_[record.layer];
  cpu::expand(layer, tasks_, mailbox_.input, record.routes / layer.routing.top_k, record.cpu_inner,
              mailbox_.inner, precision, pool_);
  if (record.cpu_outer > 0)
    cpu::contract(layer, tasks_, mailbox_.inner, record.cpu_outer, mailbox_.outer, precision, pool_);
}

}  // namespace spillway::offload
