#include "base/arena.h"

#include <random>
#include <vector>

#include "run.h"

namespace spillway {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Chunks are cut end to end from addresses that are never touched, so neighbours always meet.
struct FakeDevice {
  static inline std::map<uint8_t*, int64_t> chunks;
  int64_t limit = int64_t{1} << 40;
  uintptr_t next = 1 << 30;
  int calls = 0;

  static int64_t held() {
    int64_t bytes = 0;
    for (const auto& [start, size] : chunks) bytes += size;
    return bytes;
  }

  Arena::Source source() {
    return [this](int64_t bytes) -> Arena::Chunk {
      require(held() + bytes <= limit, "out of memory");
      auto* start = reinterpret_cast<uint8_t*>(std::exchange(next, next + bytes));
      chunks[start] = bytes;
      ++calls;
      return {start, [](uint8_t* old) { chunks.erase(old); }};
    };
  }
};

void blocks_are_aligned_disjoint_and_inside_chunks() {
  FakeDevice device;
  Arena arena(device.source());
  std::mt19937 random(0);
  std::map<uint8_t*, int64_t> live;
  for (int step = 0; step < 20000; ++step) {
    if (random() % 100 < live.size()) {
      arena.release(live.extract(std::next(live.begin(), random() % live.size())).key());
      continue;
    }
    const int64_t bytes = random() % (int64_t{1} << random() % 25);
    auto* block = static_cast<uint8_t*>(arena.allocate(bytes));
    const auto [at, fresh] = live.emplace(block, bytes);
    require(fresh && reinterpret_cast<uintptr_t>(block) % 256 == 0, "a block is repeated or misaligned");
    require(at == live.begin() || std::prev(at)->first + std::prev(at)->second <= block, "overlap before");
    require(std::next(at) == live.end() || block + bytes <= std::next(at)->first, "overlap after");
    const auto chunk = std::prev(FakeDevice::chunks.upper_bound(block));
    require(block + bytes <= chunk->first + chunk->second, "a block leaves its chunk");
  }
  for (const auto& [block, bytes] : live) arena.release(block);
  arena.trim();
  require(FakeDevice::held() == 0, "free blocks were not merged back into chunks");
}

void a_repeated_workload_stops_asking() {
  FakeDevice device;
  Arena arena(device.source());
  const auto run = [&] {
    std::vector<void*> blocks;
    for (int i = 0; i < 3; ++i) blocks.push_back(arena.allocate(8 * kMiB));
    for (void* block : blocks) arena.release(block);
    arena.release(arena.allocate(10 * kMiB));
  };
  for (int i = 0; i < 3; ++i) run();
  const int calls = device.calls;
  run();
  require(device.calls == calls, "the fourth run asked for memory");
}

void many_weights_waste_little() {
  FakeDevice device;
  Arena arena(device.source());
  constexpr int64_t kWeight = 9 * kMiB / 2, kCount = 1000;
  for (int i = 0; i < kCount; ++i) arena.allocate(kWeight);
  require(FakeDevice::held() < kWeight * kCount * 1.05, "held ", FakeDevice::held(), " bytes");
}

void unused_chunks_make_room_unless_they_are_kept() {
  for (const auto growth : {Arena::Growth::replace_unused, Arena::Growth::keep_unused}) {
    FakeDevice device{.limit = 100 * kMiB};
    Arena arena(device.source(), growth);
    arena.release(arena.allocate(60 * kMiB));
    bool fits = true;
    try {
      arena.release(arena.allocate(70 * kMiB));
    } catch (const Error&) {
      fits = false;
    }
    require(fits == (growth == Arena::Growth::replace_unused), "70 MiB fit: ", fits);
    require(arena.allocate(60 * kMiB) != nullptr, "the arena is unusable afterwards");
  }
}

}  // namespace
}  // namespace spillway

int main() {
  using namespace spillway;
  return run_tests({blocks_are_aligned_disjoint_and_inside_chunks, a_repeated_workload_stops_asking,
                    many_weights_waste_little, unused_chunks_make_room_unless_they_are_kept});
}
