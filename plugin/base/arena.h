// Hands out blocks of large chunks, so that a steady workload stops asking the system for memory.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

namespace spillway {

// Blocks are aligned to kAlignment. Safe from several threads.
class Memory {
 public:
  static constexpr int64_t kAlignment = 256;

  virtual void* allocate(int64_t bytes) = 0;  // throws an Error when memory runs out
  virtual void release(void* block) = 0;
  virtual ~Memory() = default;
};

// Best fit, with neighbouring free blocks merged. It never touches the memory, which may be a GPU's.
class Arena final : public Memory {
 public:
  using Chunk = std::unique_ptr<uint8_t, std::function<void(uint8_t*)>>;
  using Source = std::function<Chunk(int64_t bytes)>;

  // Whether the arena returns its unused chunks, all too small, before it takes a larger one.
  enum class Growth { replace_unused, keep_unused };

  // An `exact` arena takes no more than a block needs, in whole pages.
  explicit Arena(Source source, Growth growth = Growth::replace_unused, bool exact = false);

  void* allocate(int64_t bytes) override;
  void release(void* block) override;

  void trim();  // returns the chunks that hold no block

 private:
  struct Block {
    int64_t bytes;
    bool used;
  };

  void grow(int64_t bytes);
  void return_unused();
  void add_free(uint8_t* start, int64_t bytes);
  int64_t remove_free(uint8_t* start);

  Source source_;
  Growth growth_;
  bool exact_;
  std::mutex mutex_;
  std::map<uint8_t*, std::pair<Chunk, int64_t>> chunks_;  // with their sizes
  std::map<uint8_t*, Block> blocks_;                      // they tile the chunks
  std::set<std::pair<int64_t, uint8_t*>> free_;           // by size
  int64_t reserved_ = 0;
};

// A source of ordinary host memory.
Arena::Chunk allocate_host_chunk(int64_t bytes);

}  // namespace spillway
