#include "cpu/shared_pool.h"

#include <map>

namespace spillway::cpu {

std::shared_ptr<SharedPool> SharedPool::of(int threads) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<SharedPool>> pools;
  const std::lock_guard lock(mutex);
  std::shared_ptr<SharedPool> pool = pools[threads].lock();
  if (!pool) pools[threads] = pool = std::make_shared<SharedPool>(threads);
  return pool;
}

// The workers linger after `rest`, and so spin from one loop of a run to the next.
void SharedPool::run(int64_t count, Task task, const void* state) {
  const std::lock_guard lock(turn_);
  workers_.wake();
  workers_.for_each(count, [&](int64_t i) { task(state, i); });
  workers_.rest();
}

}  // namespace spillway::cpu
