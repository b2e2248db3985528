// Everything that the library exports: the runtime's two entry points and the C API of spillway.h.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "formats/formats.h"
#include "ort/factory.h"
#include "spillway.h"

namespace spillway::ort {
namespace {

template <class Body>
Text message_on_failure(const Body& body) noexcept {
  thread_local char message[1024];
  try {
    body();
    return nullptr;
  } catch (...) {
    std::snprintf(message, sizeof message, "%s", Api::current_message());
    return message;
  }
}

// The caller's struct may be older or newer than ours.
template <class T>
void deliver(const T& value, T* result, size_t size = sizeof(T)) {
  require(result != nullptr, "the pointer to the result is null");
  std::memset(result, 0, size);
  std::memcpy(result, &value, std::min(size, sizeof value));
}

cuda::MemoryCapacity capacity_of(int device) {
  if (device == SPILLWAY_DEVICE_CPU) return {os::total_memory(), os::available_memory()};
  if constexpr (kWithCuda) {
    const cuda::DeviceScope scope(device);
    return cuda::memory_capacity();
  }
  fail("this build has no GPU support");
}

}  // namespace
}  // namespace spillway::ort

using namespace spillway;
using namespace spillway::ort;

extern "C" {

SPILLWAY_EXPORT Status CreateEpFactories(Text, const OrtApiBase* base, const OrtLogger* logger,
                                         OrtEpFactory** result, size_t room, size_t* count) noexcept {
  const Text error = message_on_failure([&] {
    const Api api(*base);
    std::vector<std::unique_ptr<Factory>> factories;  // GPUs first: that is the order of preference
    if constexpr (kWithCuda) {
      if (auto factory = make_gpu_factory(api, api.log_to(logger))) factories.push_back(std::move(factory));
    }
    factories.push_back(make_cpu_factory(api));
    *count = std::min(room, factories.size());
    for (size_t i = 0; i < *count; ++i) result[i] = factories[i].release();
  });
  // The runtime may be too old for Api, but every version's table starts with CreateStatus.
  using CreateStatus = Status (*)(ErrorCode, Text);
  return error ? (*static_cast<const CreateStatus*>(base->GetApi(1)))(ErrorCode::fail, error) : nullptr;
}

SPILLWAY_EXPORT Status ReleaseEpFactory(OrtEpFactory* factory) noexcept {
  delete static_cast<Factory*>(factory);
  return nullptr;
}

Text spillway_get_memory(int32_t device, SpillwayMemory* memory, size_t size) {
  return message_on_failure([&] {
    const auto [total, free] = capacity_of(device);
    deliver({static_cast<uint64_t>(total), static_cast<uint64_t>(free)}, memory, size);
  });
}

Text spillway_count_options(size_t* count) {
  return message_on_failure([&] { deliver(option_table().size(), count); });
}

Text spillway_get_option(size_t index, SpillwayOption* option, size_t size) {
  return message_on_failure([&] {
    require(index < option_table().size(), "there is no option ", index);
    const OptionInfo& info = option_table()[index];
    deliver({info.key, info.values, info.default_value, info.description}, option, size);
  });
}

Text spillway_check_weight_format(int64_t id, Text what) {
  return message_on_failure([&] { format_from_id(id, what ? what : "the id"); });
}

Text spillway_get_statistics(Text session_id, SpillwayStatistics* statistics, size_t size) {
  return message_on_failure([&] {
    require(session_id != nullptr, "the session id is null");
    const auto found = find_statistics(session_id);
    require(found != nullptr, "no live session has the id '", session_id, "'");
    deliver({found->hits, found->misses, found->promotions, found->uploaded_bytes, found->routed_bytes,
             found->distinct_bytes, found->expert_bytes, found->resident_bytes},
            statistics, size);
  });
}

}  // extern "C"
