#include "experts/engine/miss_server.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <utility>

namespace spillway::offload {

MissServer::MissServer(const HostStore& store, HostCache& cache, cpu::WorkerPool& pool,
                       Statistics& statistics, cuda::Doorbell& doorbell, cuda::Mailbox mailbox,
                       std::vector<cpu::Precision> precisions)
    : store_(store),
      cache_(cache),
      pool_(pool),
      statistics_(statistics),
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

void MissServer::list_misses(const cuda::Record& record, bool unreachable) {
  routes_.clear();
  for (int route = 0; route < record.routes; ++route) {
    if (record.miss[route] >= 0 && record.is_unreachable[route] == unreachable) routes_.push_back(route);
  }
  std::ranges::sort(routes_, {}, [&](int route) { return std::pair(record.miss[route], route); });
  tasks_.clear();
  experts_.clear();
  for (auto next = routes_.cbegin(); next != routes_.cend();) {
    const auto first = next;
    while (next != routes_.cend() && record.miss[*next] == record.miss[*first]) ++next;
    experts_.push_back(record.expert[*first]);
    tasks_.push_back({experts_.back(), {}, {first, next}});
  }
}

HostCache::Acquired MissServer::acquire(int layer) {
  const auto start = std::chrono::steady_clock::now();
  HostCache::Acquired held = cache_.acquire(layer, experts_, pool_);
  if (held.read_bytes > 0) {
    statistics_.read_bytes += held.read_bytes;
    statistics_.read_microseconds +=
        (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1);
  }
  return held;
}

void MissServer::compute(const cuda::Record& record, int inner_rows, int outer_rows) {
  const ExpertLayer& layer = store_.layer(record.layer);
  const HostCache::Acquired held = acquire(record.layer);
  for (size_t i = 0; i < tasks_.size(); ++i) tasks_[i].weights = held.weights[i];
  const cpu::Precision precision = precisions_[record.layer];
  cpu::expand(layer, tasks_, mailbox_.input, record.routes / layer.routing.top_k, inner_rows, mailbox_.inner,
              precision, pool_);
  if (outer_rows > 0)
    cpu::contract(layer, tasks_, mailbox_.inner, outer_rows, mailbox_.outer, precision, pool_);
}

void MissServer::pass_on(const cuda::Record& record) {
  constexpr int64_t kPiece = 256 << 10;
  const HostCache::Acquired held = acquire(record.layer);
  const int64_t bytes = store_.layout(record.layer).bytes, pieces = ceil_div(bytes, kPiece);
  pool_.for_each(std::ssize(tasks_) * pieces, [&](int64_t index) {
    const int64_t i = index / pieces, begin = index % pieces * kPiece, end = std::min(begin + kPiece, bytes);
    uint8_t* const to = mailbox_.slots + record.miss[tasks_[i].routes[0]] * bytes + begin;
    if (held.holds[i]) {
      std::memcpy(to, held.holds[i]->bytes + begin, end - begin);
    } else {
      store_.read(record.layer, experts_[i], begin, end, to,
                  nullptr);  // from the mapping, which cannot throw
    }
  });
}

void MissServer::serve(const cuda::Record& record) {
  if (record.cpu_inner > 0) {
    list_misses(record, false);
    compute(record, record.cpu_inner, record.cpu_outer);
  }
  if (record.unreachable > 0) {
    const ExpertLayer& layer = store_.layer(record.layer);
    list_misses(record, true);
    record.via_mailbox ? pass_on(record) : compute(record, layer.inner(), layer.width());
  }
}

}  // namespace spillway::offload
