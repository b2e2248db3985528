// The host's side of the doorbell, with this thread in the GPU's place. It is meant for ThreadSanitizer.
#include "experts/engine/miss_server.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <latch>
#include <numeric>
#include <random>

#include "experts/policy/read_ahead.h"
#include "run.h"

namespace spillway::offload {
namespace {

constexpr int kExperts = 6, kTopK = 2, kWidth = 512, kInner = 256;
constexpr int64_t kMatrix = kWidth * kInner;

// One ungated layer of float32 experts in a file: all of gate, then all of down.
struct Rig {
  std::mt19937 random{3};
  std::vector<float> weights = noise(2 * kExperts * kMatrix);
  const std::string path = concat("miss_server_test.", this, ".bin");
  HostStore store;
  std::vector<uint8_t> ram = std::vector<uint8_t>((kTopK + 1) * 2 * kMatrix * 4);
  std::optional<HostCache> cache;
  Statistics statistics;
  cuda::Doorbell doorbell{};
  cuda::Record record{};
  std::vector<float> input, inner = std::vector<float>(kTopK * kInner),
                            outer = std::vector<float>(kTopK * kWidth);
  std::vector<uint8_t> slots = std::vector<uint8_t>(kTopK * 2 * kMatrix * 4);
  cpu::WorkerPool pool{3};
  std::optional<MissServer> server;
  uint64_t sequence = 0;

  explicit Rig(bool reads) : input(kWidth) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(weights.data());
    const int64_t size = std::span(weights).size_bytes();
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char*>(bytes), size);
    ExpertLayer layer{kExperts, {kTopK}};
    layer.banks[kGate] = {{Format::F32, kInner, kWidth}, {{bytes, kMatrix * 4}}};
    layer.banks[kDown] = {{Format::F32, kWidth, kInner}, {{bytes + size / 2, kMatrix * 4}}};
    for (int64_t at : {int64_t{0}, size / 2})
      store.add_tensor(bytes + at, size / 2, os::FileRegion{path, at, size / 2});
    store.add_layer(layer);
    cache.emplace(store);
    if (reads) {
      store.use_reads();
      HostCache::Pool only{store.layout(0).bytes, {0}};
      for (int slot = 0; slot <= kTopK; ++slot) only.slots.push_back({&ram[slot * only.slot_bytes]});
      cache->set_pools({only});
    }
    server.emplace(store, *cache, pool, statistics, doorbell,
                   cuda::Mailbox{input.data(), inner.data(), outer.data(), slots.data()},
                   std::vector<cpu::Precision>(1));
  }

  ~Rig() { std::filesystem::remove(path); }

  std::vector<float> noise(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = float(int(random() % 5) - 2);  // so that every sum is exact
    return values;
  }

  // The second route misses.
  void ring(int expert, bool via_mailbox) {
    std::ranges::copy(noise(kWidth), input.begin());
    doorbell.request = &record;
    record = {
        .sequence = ++sequence, .routes = kTopK, .misses = 1, .unreachable = 1, .via_mailbox = via_mailbox};
    record.miss[0] = cuda::Record::kHit, record.expert[1] = int16_t(expert), record.is_unreachable[1] = true;
    pool.wake();
    std::atomic_ref(doorbell.rung).store(sequence);
    while (std::atomic_ref(doorbell.answered).load() != sequence) std::this_thread::yield();
    pool.rest();
  }

  void check_result(int expert) const {
    const float *gate = &weights[expert * kMatrix], *down = &weights[(kExperts + expert) * kMatrix];
    for (const int row : {0, kInner - 1}) {
      require(inner[kInner + row] == std::inner_product(input.begin(), input.end(), gate + row * kWidth, 0.f),
              "a wrong inner row");
    }
    for (const int row : {0, kWidth - 1}) {
      require(outer[kWidth + row] ==
                  std::inner_product(inner.begin() + kInner, inner.end(), down + row * kInner, 0.f),
              "a wrong output");
    }
  }
};

void misses_are_served_from_either_source() {
  for (const bool reads : {false, true}) {
    Rig rig(reads);
    const std::jthread reader([&](std::stop_token stop) { read_ahead(rig.store.tensors(), stop); });
    std::vector<uint8_t> promoted(rig.store.layout(0).bytes);
    const std::jthread promoter(
        [&] { rig.store.read(0, 1, 0, std::ssize(promoted), promoted.data(), nullptr); });
    for (int step = 0; step < 60; ++step) {
      const int expert = int(rig.random() % kExperts);
      if (step % 20 == 0)
        std::this_thread::sleep_for(std::chrono::milliseconds(20));  // the workers fall asleep
      rig.ring(expert, step % 3 == 0);
      rig.server->rethrow_failure();
      if (step % 3 != 0) {
        rig.check_result(expert);
      } else {
        require(
            !std::memcmp(&rig.slots[kMatrix * 4], &rig.weights[(kExperts + expert) * kMatrix], kMatrix * 4),
            "a wrong slot");
      }
    }
    require((rig.statistics.read_bytes > 0) == reads, "reads were miscounted");
  }
}

void a_failed_read_is_answered_and_reported_once() {
  Rig rig(true);
  std::filesystem::resize_file(rig.path, (kExperts + 1) * kMatrix * 4);
  for (int attempt = 0; attempt < 2; ++attempt) {
    rig.ring(4, false);
    require_error("the file ends there", [&] { rig.server->rethrow_failure(); });
  }
  rig.ring(0, false);
  rig.server->rethrow_failure();
  rig.check_result(0);
}

void a_stalled_worker_holds_nobody_past_the_deadline() {
  Rig rig(false);
  std::latch stalled(1), released(1);
  rig.server->post([&] { rig.pool.for_each(1, [&](int64_t) { stalled.count_down(), released.wait(); }); });
  stalled.wait();
  require(!rig.server->await_idle(std::chrono::milliseconds(20)), "a stalled job counted as done");
  int done = 0;
  rig.pool.for_each(5, [&](int64_t) { ++done; });
  require(done == 5, "the pool was not usable meanwhile");
  released.count_down();
  require(rig.server->await_idle(std::chrono::seconds(60)), "the job never ended");
  rig.ring(2, false);
  rig.check_result(2);
}

}  // namespace
}  // namespace spillway::offload

int main() {
  using namespace spillway::offload;
  return spillway::run_tests({misses_are_served_from_either_source,
                              a_failed_read_is_answered_and_reported_once,
                              a_stalled_worker_holds_nobody_past_the_deadline});
}
