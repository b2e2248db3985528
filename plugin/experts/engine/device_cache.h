// The device memory of an offloading session: the slots of its cache, and the working memory.
#pragma once

#include <algorithm>
#include <deque>

#include "cuda/runtime/sparse_memory.h"
#include "experts/policy/plan.h"

namespace spillway::offload {

class DeviceCache {
 public:
  // It starts with all the slots of the plan. Only if that lends can anything be given up.
  DeviceCache(const Plan& plan, const std::shared_ptr<Budget>& budget);

  uint8_t* slots(int size_class) const { return slots_[size_class].data(); }
  uint8_t* working() const { return working_.data(); }

  // How many more bytes could be allocated without harm. It is negative if there are too few already.
  int64_t room() const;
  // The slots that each class would have with so many more bytes, or fewer, and at most those of the plan.
  std::vector<int> slots_with(int64_t more_bytes) const;
  void resize(int size_class, int slots);
  bool is_whole() const { return std::ranges::equal(counts_, plan_.classes, {}, {}, &SizeClass::slots); }

  // What a step needs stays, as a captured graph may use it at any time. A prompt needs all, for a while.
  void hold_for_step(int64_t bytes);
  void hold_for_prompt();
  bool has_prompts() const { return has_prompts_; }
  void end_prompts();

 private:
  const Plan& plan_;
  const std::shared_ptr<Budget> budget_;
  std::deque<cuda::SparseMemory> slots_;  // by class
  std::vector<int> counts_;
  cuda::SparseMemory working_;
  int64_t step_bytes_ = 0;
  bool has_prompts_ = false;
};

}  // namespace spillway::offload
