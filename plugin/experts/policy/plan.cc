#include "experts/policy/plan.h"

#include <algorithm>

#include "base/error.h"

namespace spillway::offload {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kActivationBytes = 512 * kMiB;  // of a prompt of a few thousand tokens, and its logits

int most_slots(const LayerSize& layer, const Options& options) {
  auto found = options.node_overrides.find(layer.name);
  if (found == options.node_overrides.end()) found = options.node_overrides.find("*");
  if (found == options.node_overrides.end() || options.mode == Options::Mode::disabled) return layer.experts;
  const Options::NodeOverride& limits = found->second;
  return static_cast<int>(std::min<int64_t>(
      {layer.experts, limits.max_resident_slots, limits.device_expert_bytes / layer.slot_bytes}));
}

Plan measure(std::span<const LayerSize> layers, const Options& options) {
  for (const auto& [name, limits] : options.node_overrides) {
    require(name == "*" || std::ranges::count(layers, name, &LayerSize::name),
            "session.moe.offload.node_overrides names '", name,
            "', which is not an expert node of this session");
  }
  Plan plan;
  for (const LayerSize& layer : layers) {
    auto sized = std::ranges::find(plan.classes, layer.slot_bytes, &SizeClass::slot_bytes);
    if (sized == plan.classes.end()) sized = plan.classes.insert(sized, {layer.slot_bytes});
    plan.layers.push_back({static_cast<int>(sized - plan.classes.begin()), most_slots(layer, options)});
    sized->experts += layer.experts;
    sized->most_slots += plan.layers.back().most_slots;
    plan.expert_bytes += checked_product(layer.experts, layer.slot_bytes, "the size of a layer's experts");
    plan.largest_slot = std::max(plan.largest_slot, layer.slot_bytes);
    plan.top_k = std::max(plan.top_k, layer.top_k);
    plan.row_bytes = std::max(plan.row_bytes, layer.top_k * layer.slot_bytes);
  }
  return plan;
}

// A decode step stages one row's experts; a batch needs a slot beside its workspace.
int64_t least_working_bytes(const Plan& plan) { return std::max(plan.row_bytes, plan.largest_slot + kMiB); }

// Enough that neither a long prompt nor the longest step has to run in parts, each of which would read the
// absent experts again. A prompt's workspace leaves a quarter, and three experts, for those passing through.
int64_t roomy_working_bytes(std::span<const LayerSize> layers, const Plan& plan, const Options& options) {
  int64_t bytes = std::max(256 * kMiB, 3 * plan.largest_slot + 192 * kMiB);
  for (const LayerSize& layer : layers) {
    const int64_t passing = std::max(layer.workspace_bytes / 3 + 1, 3 * plan.largest_slot);
    const int64_t misses = std::min<int64_t>(layer.experts, int64_t{options.async_max_tokens} * layer.top_k);
    bytes =
        std::max({bytes, layer.workspace_bytes + passing, std::min(misses * layer.slot_bytes, 1024 * kMiB)});
  }
  return bytes;
}

// For the tables, and for rounding each class and the working memory to whole pages.
int64_t slack_bytes(const Plan& plan) {
  int64_t bytes = 3 * kMiB;
  for (const SizeClass& sized : plan.classes) bytes += 2 * kMiB + 128 * sized.experts;
  return bytes;
}

void give_cache(Plan& plan, int64_t budget) {
  plan.classes = divide(plan.classes, budget);
  plan.cache_bytes = 0;
  for (const SizeClass& sized : plan.classes) plan.cache_bytes += sized.slots * sized.slot_bytes;
}

}  // namespace

// Each class gets the same fraction of what it could use, and what rounding leaves goes to whichever it fits.
std::vector<SizeClass> divide(std::vector<SizeClass> classes, int64_t budget) {
  double usable = 1;
  for (SizeClass& sized : classes) {
    usable += double(sized.most_slots) * double(sized.slot_bytes);
    sized.slots = 0;
  }
  const double fraction = std::min(1.0, double(budget) / usable);
  for (const bool first_pass : {true, false}) {
    for (SizeClass& sized : classes) {
      const int64_t wanted =
          first_pass ? static_cast<int>(fraction * sized.most_slots) : sized.most_slots - sized.slots;
      const int64_t slots = std::min(wanted, budget / sized.slot_bytes);
      sized.slots += static_cast<int>(slots);
      budget -= slots * sized.slot_bytes;
    }
  }
  return classes;
}

Plan make_plan(std::span<const LayerSize> layers, const Options& options, DeviceMemory memory) {
  Plan plan = measure(layers, options);
  const int64_t free = memory.free_bytes;
  const int64_t roomy = roomy_working_bytes(layers, plan, options);
  plan.working_bytes =
      options.device_working_bytes.value_or(std::max(least_working_bytes(plan), std::min(roomy, free / 4)));

  std::optional<int64_t> given = options.device_expert_bytes;
  const char* key = "session.moe.offload.device_expert_bytes";
  if (options.device_expert_share) {
    given = static_cast<int64_t>(*options.device_expert_share * double(plan.expert_bytes));
    key = "ep.spillway.device_expert_share";
  }

  if (options.mode == Options::Mode::disabled) {
    require(plan.expert_bytes <= free, "out of device memory: the experts take ", plan.expert_bytes,
            " bytes and ", free, " are free; set session.moe.offload.mode to auto to offload them");
    give_cache(plan, plan.expert_bytes);
  } else if (given) {
    const int64_t smallest = std::ranges::min(plan.classes, {}, &SizeClass::slot_bytes).slot_bytes;
    require(*given == 0 || *given >= smallest, key, " allows ", *given, " bytes, too few for one expert of ",
            smallest, "; give more, or 0 for no cache");
    give_cache(plan, *given);
    plan.lends = options.lendable_bytes > 0 && plan.offloads();
  } else if (options.lendable_bytes > 0) {
    plan.reserved_bytes = std::min(free, options.reserve_device_bytes.value_or(0));
    const int64_t room = free - plan.reserved_bytes;
    give_cache(plan,
               std::max<int64_t>(0, room - plan.working_bytes - std::min(room, options.lendable_bytes)));
    plan.lends = plan.offloads();
    if (plan.lends)
      give_cache(plan, std::max<int64_t>(0, room - least_working_bytes(plan) - slack_bytes(plan)));
  } else {
    plan.reserved_bytes =
        options.reserve_device_bytes.value_or(std::min(kActivationBytes + memory.kv_cache_bytes, free / 2));
    give_cache(plan, std::max<int64_t>(0, free - std::min(free, plan.reserved_bytes) - plan.working_bytes));
  }

  const int64_t working = plan.offloads() ? plan.working_bytes : 0;
  require(!plan.offloads() || working >= least_working_bytes(plan),
          "session.moe.offload.device_working_bytes is ", working, ", but these experts need ",
          least_working_bytes(plan));
  const int64_t kept = plan.lends ? least_working_bytes(plan) : working;
  require(std::max(plan.cache_bytes + kept, working) <= free, "out of device memory: ", plan.cache_bytes,
          " bytes of cached experts (", key, ") and ", working,
          " of working memory (session.moe.offload.device_working_bytes) do not fit the ", free,
          " that are free");
  return plan;
}

}  // namespace spillway::offload
