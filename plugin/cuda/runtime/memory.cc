#include "cuda/runtime/memory.h"

#include <algorithm>

#include "base/error.h"

namespace spillway::cuda {
namespace {

// Freeing a chunk waits for the device, so one can be returned while work on it is queued.
Arena::Source source_of(std::function<Owned<uint8_t>(int64_t, const char*)> allocate, int ordinal) {
  return [=](int64_t bytes) {
    const DeviceScope scope(ordinal);
    return allocate(bytes, "tensors");
  };
}

class UncachedMemory final : public Memory {
 public:
  explicit UncachedMemory(int ordinal) : source_(source_of(allocate_device, ordinal)) {}

  void* allocate(int64_t bytes) override {
    Arena::Chunk chunk = source_(std::max<int64_t>(bytes, 1));
    void* block = chunk.get();
    const std::lock_guard lock(mutex_);
    blocks_.emplace(block, std::move(chunk));
    return block;
  }

  void release(void* block) override {
    const std::lock_guard lock(mutex_);
    blocks_.erase(block);
  }

 private:
  const Arena::Source source_;
  std::mutex mutex_;
  std::unordered_map<void*, Arena::Chunk> blocks_;
};

Arena::Source limited_source(int ordinal, std::shared_ptr<Budget> budget, int64_t limit) {
  const auto own = std::make_shared<Budget>("gpu_mem_limit", limit);
  return source_of(
      [=](int64_t bytes, const char* purpose) {
        return charged(own, bytes, purpose, [&] { return allocate_within(budget, bytes, purpose); });
      },
      ordinal);
}

}  // namespace

Owned<uint8_t> charged(const std::shared_ptr<Budget>& budget, int64_t bytes, const char* purpose,
                       const std::function<Owned<uint8_t>()>& allocate) {
  budget->charge(bytes, purpose);
  try {
    Owned<uint8_t> memory = allocate();
    std::function<void(uint8_t*)> release = [budget, bytes, free = memory.get_deleter()](uint8_t* data) {
      free(data);
      budget->refund(bytes);
    };
    return {memory.release(), std::move(release)};
  } catch (...) {
    budget->refund(bytes);
    throw;
  }
}

Owned<uint8_t> allocate_within(const std::shared_ptr<Budget>& budget, int64_t bytes, const char* purpose) {
  budget->make_room(bytes);
  return charged(budget, bytes, purpose, [&] { return allocate_device(bytes, purpose); });
}

std::shared_ptr<Memory> uncached_memory(int ordinal) { return std::make_shared<UncachedMemory>(ordinal); }

std::shared_ptr<Memory> pinned_memory(int ordinal) {
  return std::make_shared<Arena>(source_of(allocate_pinned, ordinal));
}

SessionMemory::SessionMemory(int ordinal, std::shared_ptr<Budget> budget, int64_t limit, bool exact)
    : source_(limited_source(ordinal, std::move(budget), limit)),
      exact_(exact),
      lasting_(std::make_shared<Arena>(source_, Arena::Growth::replace_unused, exact)),
      working_(std::make_shared<Arena>(source_, Arena::Growth::replace_unused, exact)) {}

void* SessionMemory::allocate(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto& arena = run_arena_ && run_thread_ == std::this_thread::get_id() ? run_arena_ : lasting_;
  void* block;
  try {
    block = arena->allocate(bytes);
  } catch (const Error&) {
    trim();
    block = arena->allocate(bytes);
  }
  owners_.emplace(block, arena);
  return block;
}

void SessionMemory::release(void* block) {
  const std::lock_guard lock(mutex_);
  if (const auto owner = owners_.extract(block)) owner.mapped()->release(block);
}

void SessionMemory::trim() {
  lasting_->trim();
  working_->trim();
}

std::shared_ptr<Arena> SessionMemory::create_graph_arena() const {
  return std::make_shared<Arena>(source_, Arena::Growth::keep_unused, exact_);
}

void SessionMemory::begin_run(std::shared_ptr<Arena> graph_arena) {
  const std::lock_guard lock(mutex_);
  run_arena_ = graph_arena ? std::move(graph_arena) : working_;
  adopt_thread();
}

void SessionMemory::end_run() {
  const std::lock_guard lock(mutex_);
  run_arena_.reset();
}

}  // namespace spillway::cuda
