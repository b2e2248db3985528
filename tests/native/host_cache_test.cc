// Properties of the RAM tier, on seeded random cases. One thread plays the miss server and one the session.
#include "experts/policy/host_cache.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <numeric>
#include <random>

#include "cpu/worker_pool.h"
#include "run.h"

namespace spillway::offload {
namespace {

constexpr int kLayers = 4, kExperts = 16, kTopK = 2, kEntries = kLayers * kExperts, kWidth = 32;

// Layers of two sizes in a file. Each word of an expert is its entry.
struct Rig {
  const std::string path = concat("host_cache_test.", this, ".bin");
  std::vector<int32_t> words;
  HostStore store;
  Plan plan;
  std::optional<ExpertCache> device;
  std::vector<uint8_t> ram;
  std::optional<HostCache> cache;
  cpu::WorkerPool pool{2};
  std::map<int, const HostCache::Slot*> table;  // the device's, of exposed experts

  static int inner_of(int layer) { return layer % 2 ? 64 : 32; }

  // The shares are of all experts, and for `pinned`, of the slots.
  Rig(bool reads, double in_ram, double pinned) {
    for (int tensor = 0; tensor < 2 * kLayers; ++tensor) {
      for (int expert = 0; expert < kExperts; ++expert)
        words.insert(words.end(), kWidth * inner_of(tensor / 2), tensor / 2 * kExperts + expert);
    }
    const auto* const start = reinterpret_cast<const uint8_t*>(words.data());
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char*>(start), 4 * std::ssize(words));
    std::vector<LayerSize> sizes;
    int64_t at = 0;
    for (int index = 0; index < kLayers; ++index) {
      const int64_t matrix = 4 * kWidth * inner_of(index), bank = kExperts * matrix;
      ExpertLayer layer{kExperts, {kTopK}};
      layer.banks[kGate] = {{Format::F32, inner_of(index), kWidth}, {{start + at, matrix}}};
      layer.banks[kDown] = {{Format::F32, kWidth, inner_of(index)}, {{start + at + bank, matrix}}};
      for (int i = 0; i < 2; ++i, at += bank)
        store.add_tensor(start + at, bank, os::FileRegion{path, at, bank});
      store.add_layer(layer);
      sizes.push_back({kExperts, kTopK, store.layout(index).bytes});
    }
    plan = make_plan(
        sizes,
        parse_options({{"session.moe.offload.mode", "auto"}, {"ep.spillway.device_expert_share", "0.25"}},
                      "provider.", nullptr),
        {1 << 30});
    device.emplace(sizes, plan);
    if (reads) store.use_reads();

    ram.resize(std::max(int64_t(in_ram * double(plan.expert_bytes)), kTopK * plan.largest_slot));
    std::vector<HostCache::Pool> pools = plan_pools(plan, std::ssize(ram));
    at = 0;
    for (HostCache::Pool& each : pools) {
      for (size_t i = 0; i < each.slots.size(); ++i, at += each.slot_bytes)
        each.slots[i] = {ram.data() + at,
                         double(i) < pinned * double(each.slots.size()) ? ram.data() + at : nullptr};
    }
    require(at <= std::ssize(ram), "the pools pass their budget");
    cache.emplace(store).set_pools(pools);
  }

  ~Rig() { std::filesystem::remove(path); }

  int64_t bytes_of(int entry) const { return store.layout(entry / kExperts).bytes; }

  void check(const uint8_t* slot, int entry) const {
    const std::span values(reinterpret_cast<const int32_t*>(slot), bytes_of(entry) / 4);
    require(std::ranges::count(values, entry) == std::ssize(values), "a slot does not hold expert ", entry);
  }

  void review() {
    for (const int entry : cache->review(*device, pool)) {
      table.erase(entry);
      if (const HostCache::Slot* slot = cache->exposed(entry)) table[entry] = slot;
    }
  }

  // Returns the bytes that were read.
  int64_t serve(int layer, std::span<const int> experts) {
    const HostCache::Acquired held = cache->acquire(layer, experts, pool);
    for (size_t i = 0; i < experts.size(); ++i) {
      require(held.holds[i] || !store.uses_reads(), "the mapping was used");
      if (held.holds[i]) check(held.holds[i]->bytes, layer * kExperts + experts[i]);
    }
    return held.read_bytes;
  }
};

void nothing_is_read_while_it_is_replaced() {
  std::mt19937 random(1);
  for (int round = 0; round < 24; ++round) {
    const bool reads = round % 3 > 0;
    Rig rig(reads, round / 24.0, reads ? round % 4 / 3.0 : 1);
    std::vector<std::pair<int, HostCache::Hold>> sources, saved;  // of copies that last across runs
    for (int run = 0; run < 150; ++run) {
      rig.review();
      std::vector<std::vector<int>> wanted(kLayers, std::vector<int>(kExperts));
      for (int layer = 0; layer < kLayers; ++layer) {
        std::iota(wanted[layer].begin(), wanted[layer].end(), 0);
        std::shuffle(wanted[layer].begin() + run / 50, wanted[layer].end(), random);
        wanted[layer].resize(1 + random() % std::min(rig.cache->room(layer), kExperts));
        for (const int expert : wanted[layer]) rig.device->use(layer * kExperts + expert);
      }
      auto server = std::async(std::launch::async, [&] {
        for (int layer = 0; layer < kLayers; ++layer) rig.serve(layer, wanted[layer]);
      });
      for (int i = 0; i < 4; ++i) {
        const int entry = int(random() % kEntries);
        if (const auto copy =
                rig.cache->find(entry / kExperts, entry % kExperts, i % 2 ? &rig.pool : nullptr))
          rig.check(copy->bytes, entry);
        if (auto source = rig.cache->hold_exposed(entry)) sources.emplace_back(entry, source);
        if (auto slot = rig.cache->take_slot_for(entry)) {
          std::fill_n(reinterpret_cast<int32_t*>(slot->bytes), rig.bytes_of(entry) / 4, entry);
          saved.emplace_back(entry, slot);
        }
      }
      for (const auto& [entry, slot] : rig.table) rig.check(slot->on_device, entry);
      server.get();
      for (const auto& [entry, slot] : rig.table) rig.check(slot->on_device, entry);
      for (const auto& [entry, slot] : sources) rig.check(slot->bytes, entry);
      if (random() % 3 == 0) {
        for (const auto& [entry, slot] : saved) rig.cache->adopt(entry, slot);
        sources.clear(), saved.clear();
      }
      rig.device->advance(1);
    }
  }
}

void ram_that_holds_what_the_device_lacks_spares_the_disk() {
  Rig rig(true, 0.85, 1);
  for (int pass = 0; pass < 3; ++pass) {
    int64_t bytes = 0;
    for (int entry = 0; entry < kEntries; ++entry) {
      rig.review();
      rig.device->use(entry);
      // The first pass also reads those of the device, as if they had been promoted since.
      if (pass == 0 || !rig.device->has_or_awaits(entry))
        bytes += rig.serve(entry / kExperts, std::array{entry % kExperts});
    }
    require((bytes > 0) == (pass == 0), "pass ", pass, " read ", bytes, " bytes");
  }
}

void a_spare_copy_stays_once_the_device_gives_its_expert_up() {
  for (int leaving = 0; leaving < kExperts / 4; ++leaving) {
    Rig rig(true, 0.85, 1);
    for (int entry = 0; entry < kEntries; ++entry) {
      rig.review();
      if (!rig.device->has_or_awaits(entry) || entry == leaving)
        rig.serve(entry / kExperts, std::array{entry % kExperts});
    }
    rig.review();
    require(!rig.cache->take_slot_for(leaving), "it was copied twice");
    rig.serve(2, std::array{0, 1});  // these need slots before the next review
    require(rig.serve(0, std::array{leaving}) == 0, "its copy was overwritten");
  }
}

void an_expert_stays_exposed_until_it_has_reached_the_device() {
  Rig rig(true, 0.85, 1);
  rig.serve(0, std::array{15});
  for (int use = 0; use < 5; ++use) rig.device->use(15);
  const auto swaps = rig.device->begin_swaps(1e9, true);
  require(swaps.size() == 1 && swaps[0].incoming == 15, "it was not promoted");
  rig.review();
  require(rig.table.contains(15), "its slot was given up");
}

void the_most_used_are_pinned() {
  for (const bool reads : {false, true}) {
    Rig rig(reads, reads ? 0.8 : 0.2, reads ? 0.25 : 1);
    for (int entry = 0; entry < kEntries; ++entry) rig.serve(entry / kExperts, std::array{entry % kExperts});
    for (int run = 0; run < 40; ++run) {
      rig.review();
      for (int layer = 0; layer < kLayers; ++layer) {
        rig.serve(layer, std::array{13, 14});
        for (const int expert : {13, 14}) rig.device->use(layer * kExperts + expert);
      }
    }
    for (int layer = 0; layer < kLayers; ++layer) {
      for (const int expert : {13, 14})
        require(rig.table.contains(layer * kExperts + expert), "one is not pinned");
    }
  }
}

void a_short_read_loses_no_slot() {
  Rig rig(true, 0, 1);
  std::filesystem::resize_file(rig.path, 2 * std::ssize(rig.words));
  for (int attempt = 0; attempt < 5; ++attempt)
    require_error("the file ends there", [&] { rig.serve(3, std::array{1, 2}); });
  rig.serve(0, std::array{1, 2});
}

}  // namespace
}  // namespace spillway::offload

int main() {
  using namespace spillway::offload;
  return spillway::run_tests({nothing_is_read_while_it_is_replaced,
                              ram_that_holds_what_the_device_lacks_spares_the_disk,
                              a_spare_copy_stays_once_the_device_gives_its_expert_up,
                              an_expert_stays_exposed_until_it_has_reached_the_device,
                              the_most_used_are_pinned, a_short_read_loses_no_slot});
}
