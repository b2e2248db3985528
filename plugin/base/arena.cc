#include "base/arena.h"

#include <algorithm>
#include <cstdlib>

#include "base/common.h"
#include "base/error.h"

namespace spillway {
namespace {

constexpr int64_t kChunkUnit = 2 << 20;  // a GPU's page
constexpr int64_t kMostSlack = 64 << 20;
constexpr int64_t kLargestBlock = int64_t{1} << 60;

}  // namespace

Arena::Arena(Source source, Growth growth, bool exact)
    : source_(std::move(source)), growth_(growth), exact_(exact) {}

void* Arena::allocate(int64_t bytes) {
  require(bytes >= 0 && bytes <= kLargestBlock, "cannot allocate ", bytes, " bytes");
  bytes = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  const std::lock_guard lock(mutex_);
  if (free_.empty() || free_.rbegin()->first < bytes) grow(bytes);
  uint8_t* start = free_.lower_bound({bytes, nullptr})->second;
  if (const int64_t rest = remove_free(start) - bytes; rest > 0) add_free(start + bytes, rest);
  blocks_[start] = {bytes, true};
  return start;
}

void Arena::release(void* block) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(static_cast<uint8_t*>(block));
  if (found == blocks_.end() || !found->second.used) return;
  uint8_t* start = found->first;
  int64_t bytes = found->second.bytes;
  const auto next = blocks_.erase(found);
  // Chunks may touch by chance, so nothing merges across the start of one.
  const auto previous = chunks_.contains(start) ? blocks_.end() : std::prev(next);
  const bool merge_previous = previous != blocks_.end() && !previous->second.used;
  if (next != blocks_.end() && !next->second.used && !chunks_.contains(next->first)) {
    bytes += remove_free(next->first);
  }
  if (merge_previous) {
    start = previous->first;
    bytes += remove_free(start);
  }
  add_free(start, bytes);
}

void Arena::trim() {
  const std::lock_guard lock(mutex_);
  return_unused();
}

// Small requests share a chunk of an eighth of the arena, which bounds both the slack and the chunk count.
void Arena::grow(int64_t bytes) {
  if (growth_ == Growth::replace_unused) return_unused();
  const int64_t size =
      round_up(std::max(bytes, exact_ ? 0 : std::min(reserved_ / 8, kMostSlack)), kChunkUnit);
  Chunk chunk = source_(size);
  uint8_t* start = chunk.get();
  chunks_.try_emplace(start, std::move(chunk), size);
  add_free(start, size);
  reserved_ += size;
}

void Arena::return_unused() {
  std::erase_if(chunks_, [&](const auto& entry) {
    if (!free_.contains({entry.second.second, entry.first})) return false;
    reserved_ -= remove_free(entry.first);
    return true;
  });
}

void Arena::add_free(uint8_t* start, int64_t bytes) {
  blocks_[start] = {bytes, false};
  free_.emplace(bytes, start);
}

int64_t Arena::remove_free(uint8_t* start) {
  const int64_t bytes = blocks_.extract(start).mapped().bytes;
  free_.erase({bytes, start});
  return bytes;
}

Arena::Chunk allocate_host_chunk(int64_t bytes) {
  void* memory = std::aligned_alloc(Memory::kAlignment, bytes);
  require(memory != nullptr, "out of host memory: ", bytes, " bytes are needed");
  return {static_cast<uint8_t*>(memory), [](uint8_t* data) { std::free(data); }};
}

}  // namespace spillway
