// Work stealing, and the pool that the CPU device's sessions share. It is meant for ThreadSanitizer.
#include <algorithm>
#include <latch>

#include "cpu/shared_pool.h"
#include "run.h"

namespace spillway::cpu {
namespace {

void require_each_index_once(Parallel& pool) {
  for (int round = 0; round < 2000; ++round) {
    std::vector<int> calls(round % 37);
    pool.for_each(std::ssize(calls), [&](int64_t i) { ++calls[i]; });
    require(std::ranges::count(calls, 1) == std::ssize(calls), "an index did not run exactly once");
  }
}

void a_loop_is_whole_whether_workers_spin_or_sleep() {
  WorkerPool pool(5);
  require_each_index_once(pool);
  pool.wake();
  require_each_index_once(pool);
}

void the_share_of_a_slow_thread_is_taken_from_it() {
  WorkerPool pool(2);
  pool.wake();
  std::latch others(7);
  pool.for_each(8, [&](int64_t i) { i == 0 ? others.wait() : others.count_down(); });
  require(others.try_wait(), "the loop ended early");
}

void sessions_share_threads_and_take_turns() {
  const auto first = SharedPool::of(3), second = SharedPool::of(3);
  require(first == second && SharedPool::of(2)->threads() == 2, "pools are not shared by their size");
  const std::jthread other([&] { require_each_index_once(*second); });
  require_each_index_once(*first);
}

}  // namespace
}  // namespace spillway::cpu

int main() {
  using namespace spillway::cpu;
  return spillway::run_tests({a_loop_is_whole_whether_workers_spin_or_sleep,
                              the_share_of_a_slow_thread_is_taken_from_it,
                              sessions_share_threads_and_take_turns});
}
