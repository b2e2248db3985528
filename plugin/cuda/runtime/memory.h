// Where tensors and scratch space come from. Any device may be current.
#pragma once

#include <atomic>
#include <thread>
#include <unordered_map>

#include "base/arena.h"
#include "base/budget.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

// What `allocate` gives, which counts against `budget` for as long as it lives.
Owned<uint8_t> charged(const std::shared_ptr<Budget>& budget, int64_t bytes, const char* purpose,
                       const std::function<Owned<uint8_t>()>& allocate);

// Such memory of the current device. The budget's lenders make room for it.
Owned<uint8_t> allocate_within(const std::shared_ptr<Budget>& budget, int64_t bytes, const char* purpose);

std::shared_ptr<Memory> uncached_memory(int ordinal);  // each block goes back to the driver when released
std::shared_ptr<Memory> pinned_memory(int ordinal);

// A session's device memory. A block is released while work that uses it is still queued, and a graph uses
// its blocks again at every replay. Three kinds of arena keep that safe:
//  - outside runs (weights, bound inputs): one in which no released block has work pending;
//  - in an ordinary run: one that is reused in the order of the session's stream;
//  - in a captured run: one for that graph alone, from which nothing is allocated afterwards.
class SessionMemory final : public Memory {
 public:
  // Its arenas also share a `limit` of their own, unless that is 0. They may be `exact`, as Arena has it.
  SessionMemory(int ordinal, std::shared_ptr<Budget> budget, int64_t limit, bool exact);

  void* allocate(int64_t bytes) override;
  void release(void* block) override;
  void trim();  // returns what neither a tensor nor a graph uses

  // It lasts until its owner and its last block have gone.
  std::shared_ptr<Arena> create_graph_arena() const;

  // The calling thread's blocks belong to a run until `end_run`. `graph_arena` is null in an ordinary run.
  void begin_run(std::shared_ptr<Arena> graph_arena);
  void adopt_thread() { run_thread_ = std::this_thread::get_id(); }  // the run has moved to the caller
  void end_run();

 private:
  const Arena::Source source_;
  const bool exact_;
  const std::shared_ptr<Arena> lasting_, working_;
  std::atomic<std::thread::id> run_thread_;
  std::mutex mutex_;
  std::shared_ptr<Arena> run_arena_;  // null outside runs
  std::unordered_map<void*, std::shared_ptr<Arena>> owners_;
};

}  // namespace spillway::cuda
