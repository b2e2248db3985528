// Properties of the planner, the cache and the budget, on seeded random cases.
#include <algorithm>
#include <random>
#include <thread>
#include <utility>

#include "base/budget.h"
#include "experts/policy/cache.h"
#include "run.h"

namespace spillway::offload {
namespace {

constexpr int64_t kMiB = 1 << 20, kPlenty = int64_t{1} << 50;

struct Case {
  std::vector<LayerSize> layers;
  Options options = parse_options({{"session.moe.offload.mode", "auto"}}, "provider.", nullptr);
  int64_t bytes = 0;

  explicit Case(std::mt19937_64& random) {
    for (int i = 0, count = 1 + random() % 6; i < count; ++i) {
      const int experts = 1 + random() % 40;
      layers.push_back({experts, 1 + int(random() % std::min(experts, 8)),
                        int64_t(1 + random() % 3) * 3 * kMiB, concat("n", i)});
      bytes += experts * layers.back().slot_bytes;
      if (random() % 4 == 0) options.node_overrides[layers.back().name].max_resident_slots = random() % 20;
    }
  }

  int most_slots(int layer) const {
    const auto found = options.node_overrides.find(layers[layer].name);
    return int(std::min<int64_t>(layers[layer].experts, found == options.node_overrides.end()
                                                            ? INT64_MAX
                                                            : found->second.max_resident_slots));
  }
};

void a_plan_passes_no_budget_and_wastes_no_slot() {
  std::mt19937_64 random(1);
  int planned = 0;
  for (int round = 0; round < 3000; ++round) {
    Case test(random);
    const int64_t free = random() % (3 * test.bytes);
    if (round % 3 == 0) test.options.lendable_bytes = 1 + random() % test.bytes;
    if (round % 2) test.options.device_expert_bytes = random() % (test.bytes * 5 / 4);
    Plan plan;
    try {
      plan = make_plan(test.layers, test.options, {free, int64_t(random() % test.bytes)});
    } catch (const Error& error) {
      const std::string message = error.what();
      require(message.starts_with("out of device memory") ||
                  message.find("too few for one expert") != message.npos,
              message);
      continue;
    }
    ++planned;
    if (test.options.lendable_bytes > 0) {
      require(plan.lends == plan.offloads(), "an offloaded cache does not lend");
      require(!plan.lends || (plan.cache_bytes + plan.row_bytes <= free && plan.working_bytes <= free),
              "a step or a prompt would not fit");
      continue;
    }
    const int64_t budget = test.options.device_expert_bytes.value_or(
        std::max<int64_t>(0, free - plan.reserved_bytes - plan.working_bytes));
    int64_t used = 0;
    for (const SizeClass& sized : plan.classes) {
      used += sized.slots * sized.slot_bytes;
      require(sized.slots == sized.most_slots || budget - plan.cache_bytes < sized.slot_bytes,
              "a slot more would fit");
    }
    require(used == plan.cache_bytes && used <= budget, "the cache passes its budget");
    require(!plan.offloads() || (plan.working_bytes >= plan.row_bytes && used + plan.working_bytes <= free),
            "the plan does not fit");
  }
  require(planned > 1000, "only ", planned, " cases had a plan");
}

// `content` plays the device: what each slot really holds, or nothing while a copy is under way.
void no_slot_is_read_while_it_is_replaced() {
  std::mt19937_64 random(2);
  int swaps = 0;
  for (int round = 0; round < 120; ++round) {
    Case test(random);
    test.options.device_expert_share = double(random() % 70) / 100 + 0.3;
    if (test.bytes < 30 * kMiB) continue;
    const Plan plan = make_plan(test.layers, test.options, {kPlenty});
    ExpertCache cache(test.layers, plan);
    const auto place = [&](int entry, int slot) {
      return std::pair(plan.layers[cache.layer_of(entry)].size_class, slot);
    };
    std::map<std::pair<int, int>, int> content;
    for (int entry = 0; entry < cache.size(); ++entry) {
      if (cache.slot(entry) != ExpertCache::kAbsent) content[place(entry, cache.slot(entry))] = entry;
    }
    std::vector<ExpertCache::Swap> copying;
    const auto finish = [&](const ExpertCache::Swap& swap) {
      content[place(swap.incoming, swap.slot)] = swap.incoming;
      cache.finish_swap(swap);
    };

    const bool lends = round % 2;  // up to step 250, after which vacant slots take some steps to fill
    for (int step = 0; step < 400; ++step) {
      for (int i = 0; i < 8; ++i) cache.use(int((random() % 10 + step / 50 * 7) % cache.size()));
      if (const int entry = int(random() % cache.size());
          step % 5 == 0 && cache.slot(entry) == ExpertCache::kAbsent) {
        cache.use_in_prompt(entry, 30, 100);
        if (const auto swap = cache.swap_within_layer(entry)) content[place(entry, swap->slot)] = entry;
      }
      cache.advance(step % 97 == 0 ? 5000 : 1);
      std::erase_if(copying, [&](const ExpertCache::Swap& swap) {
        if (random() % 3) return false;
        random() % 20 ? finish(swap) : cache.cancel_swap(swap);
        return true;
      });
      if (lends && step % 23 == 0 && step < 250) {  // the cache lends memory, or gets it back
        for (const ExpertCache::Swap& swap : std::exchange(copying, {})) finish(swap);
        for (int sized = 0; sized < std::ssize(plan.classes); ++sized) {
          const int most = plan.classes[sized].slots, slots = step > 220 ? most : int(random() % (most + 1));
          for (const auto [entry, from, to] : cache.resize(sized, slots)) {
            require(content.extract({sized, from}).mapped() == entry, "a move takes another expert");
            require(to == ExpertCache::kAbsent || content.emplace(std::pair(sized, to), entry).second,
                    "a move overwrites an expert");
          }
        }
      }
      for (const ExpertCache::Swap& swap : cache.begin_swaps(40e9)) {
        require(content.erase(place(swap.incoming, swap.slot)) == (swap.outgoing != ExpertCache::kAbsent),
                "two copies into one slot");
        copying.push_back(swap);
        ++swaps;
      }

      std::vector<int> held(test.layers.size());
      for (const ExpertCache::Swap& swap : copying) ++held[cache.layer_of(swap.incoming)];
      for (int entry = 0; entry < cache.size(); ++entry) {
        if (cache.slot(entry) == ExpertCache::kAbsent) continue;
        const auto at = place(entry, cache.slot(entry));
        require(at.second < cache.slots(at.first), "a slot outside the cache");
        require(content.contains(at) && content[at] == entry, "a slot does not hold its expert");
        ++held[cache.layer_of(entry)];
      }
      int total = 0, slots = 0;
      for (int layer = 0; layer < std::ssize(held); total += held[layer++]) {
        require(held[layer] <= test.most_slots(layer), "a layer passes its override");
      }
      for (const SizeClass& sized : plan.classes) slots += sized.slots;
      require(total == slots || (lends && step < 300), "a slot was lost");
    }
  }
  require(swaps > 300, "only ", swaps, " swaps were tried");
}

void a_group_never_passes_its_limit() {
  const auto first = Budget::open(0, "group", 1000), second = Budget::open(0, "group", 0);
  require(first == second && Budget::open(1, "group", 0) != first && !Budget::open(0, "", 0)->remaining(),
          "groups are mixed up");
  require_error("has a limit of 1000", [] { Budget::open(0, "group", 999); });
  std::atomic<int> granted = 0;
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&] {
        require_error("gpu_device_mem_limit leaves 6 of 1000", [&] {
          for (;; ++granted) first->charge(7, "a test");
        });
      });
    }
  }
  require(granted == 142, granted.load(), " charges were granted");
  first->refund(7);
  require(second->remaining() == 13, "a refund was lost");
}

}  // namespace
}  // namespace spillway::offload

int main() {
  using namespace spillway::offload;
  return spillway::run_tests({a_plan_passes_no_budget_and_wastes_no_slot,
                              no_slot_is_read_while_it_is_replaced, a_group_never_passes_its_limit});
}
