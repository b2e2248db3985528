#include "base/budget.h"

#include <map>

#include "base/error.h"

namespace spillway {
namespace {

constexpr const char* kKey = "session.moe.offload.gpu_device_mem_limit";

}  // namespace

Budget::Budget() : option_(kKey) {}

std::shared_ptr<Budget> Budget::open(int device, const std::string& group, int64_t limit) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, std::weak_ptr<Budget>> groups;
  auto budget = std::make_shared<Budget>();
  if (!group.empty()) {
    const std::lock_guard lock(mutex);
    std::erase_if(groups, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Budget>& known = groups[{device, group}];
    if (const auto shared = known.lock()) budget = shared;
    known = budget;
  }
  const std::lock_guard lock(budget->mutex_);
  if (limit == 0) return budget;
  require(budget->limit_ == 0 || budget->limit_ == limit, kKey, " is ", limit, ", but budget group '", group,
          "' has a limit of ", budget->limit_);
  require(budget->used_ <= limit, kKey, " is ", limit, ", but budget group '", group, "' already uses ",
          budget->used_);
  budget->limit_ = limit;
  return budget;
}

void Budget::charge(int64_t bytes, const char* purpose) {
  const std::lock_guard lock(mutex_);
  require(limit_ == 0 || bytes <= limit_ - used_, "out of device memory: ", bytes, " bytes are needed for ",
          purpose, ", and ", option_, " leaves ", limit_ - used_, " of ", limit_);
  used_ += bytes;
}

void Budget::refund(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  used_ -= bytes;
}

std::optional<int64_t> Budget::remaining() const {
  const std::lock_guard lock(mutex_);
  return limit_ == 0 ? std::nullopt : std::optional(limit_ - used_);
}

int64_t Budget::used() const {
  const std::lock_guard lock(mutex_);
  return used_;
}

std::shared_ptr<void> Budget::add_lender(Lender lender) {
  const std::lock_guard lock(lenders_mutex_);
  const auto added = lenders_.insert(lenders_.end(), std::move(lender));
  return {this, [this, added](void*) {
            const std::lock_guard removing(lenders_mutex_);
            lenders_.erase(added);
          }};
}

void Budget::make_room(int64_t bytes) {
  const std::lock_guard lock(lenders_mutex_);
  for (const Lender& lender : lenders_) lender(bytes);
}

}  // namespace spillway
