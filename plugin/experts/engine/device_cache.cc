#include "experts/engine/device_cache.h"

#include <algorithm>

#include "cuda/runtime/card.h"

namespace spillway::offload {

DeviceCache::DeviceCache(const Plan& plan, const std::shared_ptr<Budget>& budget)
    : plan_(plan),
      budget_(budget),
      counts_(plan.classes.size()),
      working_(budget, plan.working_bytes, "session.moe.offload.device_working_bytes", plan.lends) {
  for (const SizeClass& sized : plan.classes) {
    slots_.emplace_back(budget, sized.slots * sized.slot_bytes, "experts", plan.lends);
    resize(static_cast<int>(slots_.size()) - 1, sized.slots);
  }
}

int64_t DeviceCache::room() const {
  return std::min(cuda::memory_capacity().free - kDriverBytes, budget_->remaining().value_or(INT64_MAX));
}

// Each class may hold on to most of a piece beyond its slots, so those are taken off too.
std::vector<int> DeviceCache::slots_with(int64_t more_bytes) const {
  std::vector<SizeClass> classes = plan_.classes;
  int64_t bytes = more_bytes;
  for (size_t i = 0; i < classes.size(); ++i) {
    classes[i].most_slots = classes[i].slots;
    bytes += counts_[i] * classes[i].slot_bytes - (more_bytes < 0 ? slots_[i].piece_bytes() : 0);
  }
  std::vector<int> counts;
  for (const SizeClass& sized : divide(classes, std::max<int64_t>(bytes, 0))) {
    const int now = counts_[counts.size()];
    counts.push_back(more_bytes < 0 ? std::min(sized.slots, now) : std::max(sized.slots, now));
  }
  return counts;
}

void DeviceCache::resize(int size_class, int slots) {
  slots_[size_class].hold(slots * plan_.classes[size_class].slot_bytes);
  counts_[size_class] = slots;
}

void DeviceCache::hold_for_step(int64_t bytes) {
  if (bytes <= step_bytes_) return;
  if (!has_prompts_) working_.hold(bytes);
  step_bytes_ = bytes;
}

void DeviceCache::hold_for_prompt() {
  if (!has_prompts_) working_.hold(plan_.working_bytes);
  has_prompts_ = true;
}

void DeviceCache::end_prompts() {
  working_.hold(step_bytes_);
  has_prompts_ = false;
}

}  // namespace spillway::offload
