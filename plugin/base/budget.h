// A limit on the device memory of one session, or of a group of sessions. Safe from several threads.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

namespace spillway {

class Budget {
 public:
  Budget();
  Budget(const char* option, int64_t limit) : option_(option), limit_(limit) {}

  // Live sessions that name one group on one device get the same object. A limit of 0 sets none, and takes
  // the group's; two different limits are an error.
  static std::shared_ptr<Budget> open(int device, const std::string& group, int64_t limit);

  // Throws an error naming the option and `purpose` if this would pass the limit.
  void charge(int64_t bytes, const char* purpose);
  void refund(int64_t bytes);

  std::optional<int64_t> remaining() const;
  int64_t used() const;

  // A lender is told of each allocation beforehand, on the allocating thread, and may free memory for it.
  // It stays until the result goes, and must not wait for another thread.
  using Lender = std::function<void(int64_t bytes)>;
  [[nodiscard]] std::shared_ptr<void> add_lender(Lender lender);
  void make_room(int64_t bytes);

 private:
  const char* option_;  // that set the limit
  mutable std::mutex mutex_;
  int64_t limit_ = 0, used_ = 0;
  std::recursive_mutex lenders_mutex_;  // held while one is called
  std::list<Lender> lenders_;
};

}  // namespace spillway
