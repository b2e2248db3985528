#include "offload/plan.h"

#include <algorithm>

#include "base/error.h"

namespace spillway::offload {
namespace {

// Each class gets the same fraction of its experts, and what rounding leaves goes to whichever it fits.
void divide(Plan& plan, int64_t budget) {
  const double fraction = std::min(1.0, static_cast<double>(budget) / static_cast<double>(plan.expert_bytes));
  for (const bool first_pass : {true, false}) {
    for (SizeClass& sized : plan.classes) {
      const int64_t wanted =
          first_pass ? static_cast<int>(fraction * sized.experts) : sized.experts - sized.slots;
      const int64_t slots = std::min(wanted, (budget - plan.cache_bytes) / sized.slot_bytes);
      sized.slots += static_cast<int>(slots);
      plan.cache_bytes += slots * sized.slot_bytes;
    }
  }
}

}  // namespace

Plan make_plan(std::span<const LayerSize> layers, const Options& options, int64_t free_bytes,
               int64_t total_bytes) {
  Plan plan;
  int64_t largest_layer = 0;
  for (const LayerSize& layer : layers) {
    auto sized = std::ranges::find(plan.classes, layer.slot_bytes, &SizeClass::slot_bytes);
    if (sized == plan.classes.end()) sized = plan.classes.insert(sized, {layer.slot_bytes});
    sized->experts += layer.experts;
    plan.class_of_layer.push_back(static_cast<int>(sized - plan.classes.begin()));
    const int64_t bytes = checked_product(layer.experts, layer.slot_bytes, "the size of a layer's experts");
    plan.expert_bytes += bytes;
    largest_layer = std::max(largest_layer, bytes);
    plan.largest_slot = std::max(plan.largest_slot, layer.slot_bytes);
    plan.top_k = std::max(plan.top_k, layer.top_k);
    plan.row_bytes = std::max(plan.row_bytes, layer.top_k * layer.slot_bytes);
  }
  const int64_t working = std::max(plan.row_bytes, std::min(options.device_working_bytes, 2 * largest_layer));

  std::optional<int64_t> given = options.device_expert_bytes;
  const char* key = "session.moe.offload.device_expert_bytes";
  if (options.device_expert_share) {
    given = static_cast<int64_t>(*options.device_expert_share * static_cast<double>(plan.expert_bytes));
    key = "ep.spillway.device_expert_share";
  }

  if (options.mode == Options::Mode::disabled) {
    require(plan.expert_bytes <= free_bytes, "out of device memory: the experts take ", plan.expert_bytes,
            " bytes and ", free_bytes, " are free; set session.moe.offload.mode to auto to offload them");
    divide(plan, plan.expert_bytes);
  } else if (given) {
    divide(plan, *given);
    require(*given == 0 || plan.cache_bytes > 0, key, " allows ", *given,
            " bytes, too few for one expert of ", plan.classes[0].slot_bytes,
            "; give more, or 0 for no cache");
  } else {
    const int64_t reserve =
        options.reserve_device_bytes.value_or(std::max(int64_t{1} << 30, total_bytes / 10));
    const int64_t spare = std::max<int64_t>(0, free_bytes - reserve);
    divide(plan, plan.expert_bytes <= spare ? spare : std::max<int64_t>(0, spare - working));
  }
  if (plan.offloads()) plan.working_bytes = working;
  require(plan.cache_bytes + plan.working_bytes <= free_bytes, "out of device memory: ", plan.cache_bytes,
          " bytes of cached experts (", key, ") and ", plan.working_bytes,
          " of working memory (session.moe.offload.device_working_bytes) do not fit the ", free_bytes,
          " that are free");
  return plan;
}

}  // namespace spillway::offload
