// Threads of our own for the CPU device. A token has hundreds of short loops, and takes less time on these
// than on ONNX Runtime's.
#pragma once

#include <memory>

#include "cpu/worker_pool.h"

namespace spillway::cpu {

// Sessions that ask for as many threads get the same ones, and their loops take turns. Otherwise a model's
// threads would spin against those of its drafter.
class SharedPool final : public Parallel {
 public:
  static std::shared_ptr<SharedPool> of(int threads);
  explicit SharedPool(int threads) : workers_(threads) {}

  int threads() const override { return workers_.threads(); }
  int64_t least_work() const override { return workers_.least_work(); }

 private:
  void run(int64_t count, Task task, const void* state) override;

  std::mutex turn_;
  WorkerPool workers_;
};

}  // namespace spillway::cpu
