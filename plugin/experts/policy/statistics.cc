#include "experts/policy/statistics.h"

#include <map>
#include <mutex>

namespace spillway {
namespace {

std::mutex mutex;
std::map<std::string, std::weak_ptr<Statistics>> by_session;

}  // namespace

std::shared_ptr<Statistics> open_statistics(const std::string& session_id) {
  auto fresh = std::make_shared<Statistics>();
  if (session_id.empty()) return fresh;
  const std::lock_guard lock(mutex);
  std::erase_if(by_session, [](const auto& entry) { return entry.second.expired(); });
  if (auto shared = by_session[session_id].lock()) return shared;
  by_session[session_id] = fresh;
  return fresh;
}

std::shared_ptr<const Statistics> find_statistics(const std::string& session_id) {
  const std::lock_guard lock(mutex);
  const auto found = by_session.find(session_id);
  return found == by_session.end() ? nullptr : found->second.lock();
}

}  // namespace spillway
