// What the library exports to programs: the runtime's entry points and the C API of spillway.h.
#include <algorithm>
#include <cstring>
#include <mutex>

#include "cuda/experts/workspace.h"
#include "cuda/runtime/card.h"
#include "experts/policy/simulate.h"
#include "formats/slot.h"
#include "ops/ceilings.h"
#include "ort/entry_point.h"
#include "ort/factory.h"
#include "ort/registry.h"
#include "spillway.h"

namespace spillway::ort {
namespace {

// The runtime may be too old for Api, but every version's table starts with CreateStatus.
Status status_of(Text error, const OrtApiBase& base) {
  using CreateStatus = Status (*)(ErrorCode, Text);
  return error ? (*static_cast<const CreateStatus*>(base.GetApi(1)))(ErrorCode::fail, error) : nullptr;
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

Options options_of(const Text* entry) {
  std::map<std::string, std::string> entries;
  for (; entry && entry[0]; entry += 2) {
    require(entry[1] != nullptr, "option ", entry[0], " has no value");
    entries[entry[0]] = entry[1];
  }
  return parse_options(entries, "ep.spillwayexecutionprovider.", [](Severity, const std::string&) {});
}

std::vector<offload::LayerSize> layers_of(const SpillwayScenario& scenario) {
  const auto count = [](int64_t value, int64_t most, Text what) {
    require(value >= 1 && value <= most, what, " must be from 1 to ", most, ", not ", value);
    return static_cast<int>(value);
  };
  std::vector<offload::LayerSize> sizes(count(scenario.layers, 4096, "the number of layers"));
  const int experts = count(scenario.experts, kMaxExperts, "the number of experts");
  const int top_k = count(scenario.top_k, std::min(experts, kMaxTopK), "the number of experts in use");
  const int width = count(scenario.width, 1 << 18, "the width");
  const int inner = count(scenario.inner, 1 << 18, "the inner width");
  require(scenario.names && scenario.formats, "the layers' names or formats are null");
  for (size_t index = 0; index < sizes.size(); ++index) {
    require(scenario.names[index] != nullptr, "the name of layer ", index, " is null");
    ExpertLayer layer{.experts = experts, .routing = {top_k}};
    for (Projection projection : {kGate, kUp, kDown}) {
      const int32_t id = scenario.formats[index * kProjections + projection];
      if (projection == kUp && id == -1) continue;
      Bank& bank = layer.banks[projection];
      bank.format = format_from_id(id, "an expert's type");
      bank.rows = projection == kDown ? width : inner, bank.columns = projection == kDown ? inner : width;
      require(bank.columns % block_elements(bank.format) == 0, "rows of ", bank.columns,
              " elements are not whole ", bank.format, " blocks");
      bank.planes[kCodes].expert_bytes = bank.rows * bank.row_bytes();
    }
    sizes[index] = {experts, top_k, SlotLayout(layer).bytes, scenario.names[index],
                    cuda::prompt_workspace_bytes(layer, DType::bf16)};
  }
  return sizes;
}

SpillwayForecast forecast_of(const SpillwayScenario& scenario) {
  const Options options = options_of(scenario.entries);
  const std::vector<offload::LayerSize> layers = layers_of(scenario);
  const int64_t limit = options.gpu_device_mem_limit > 0 ? options.gpu_device_mem_limit : INT64_MAX;
  const int64_t room =
      std::min(scenario.free_bytes - (options.lendable_bytes > 0 ? offload::kDriverBytes : 0), limit);
  require(scenario.dense_bytes >= 0 && scenario.dense_bytes <= room,
          "out of device memory: the dense weights take ", scenario.dense_bytes, " bytes and ", room,
          " are free");
  require(scenario.tokens == 0 || (scenario.tokens > 0 && scenario.routes), "the routes are missing");
  const size_t routes =
      checked_product(scenario.tokens, scenario.layers * scenario.top_k, "the number of routes");

  const int64_t available = room - scenario.dense_bytes;
  const offload::Plan plan = offload::make_plan(layers, options, {available});
  const auto [hits, misses, promotions] = offload::simulate(layers, options, plan, {scenario.routes, routes});
  uint64_t slots = 0;
  for (const offload::SizeClass& sized : plan.classes) slots += sized.slots;
  return {uint64_t(available),
          uint64_t(plan.expert_bytes),
          uint64_t(plan.cache_bytes),
          uint64_t(plan.working_bytes),
          uint64_t(plan.reserved_bytes),
          slots,
          hits,
          misses,
          promotions,
          plan.lends};
}

}  // namespace
}  // namespace spillway::ort

using namespace spillway;
using namespace spillway::ort;

extern "C" {

SPILLWAY_EXPORT Status CreateEpFactories(Text name, const OrtApiBase* base, const OrtLogger* logger,
                                         OrtEpFactory** result, size_t room, size_t* count) noexcept {
  const Text error = message_on_failure([&] {
    const bool as_cuda = name && std::string_view(name) == kCudaName;
    const Api api(*base, as_cuda ? kCudaName : kOwnName);
    std::vector<std::unique_ptr<Factory>> factories;  // GPUs first: that is the order of preference
    if constexpr (kWithCuda) {
      if (auto factory = make_gpu_factory(api, api.log_to(logger))) factories.push_back(std::move(factory));
    }
    require(!as_cuda || !factories.empty(), "no GPU is usable, so Spillway cannot stand in for ", kCudaName);
    if (!as_cuda) factories.push_back(make_cpu_factory(api));
    *count = std::min(room, factories.size());
    for (size_t i = 0; i < *count; ++i) result[i] = factories[i].release();
  });
  return status_of(error, *base);
}

// Sessions and tensors call their factory when they are freed, which a program may do after it has
// unregistered the library. So a factory, which holds no device memory, stays until the process ends.
SPILLWAY_EXPORT Status ReleaseEpFactory(OrtEpFactory*) noexcept { return nullptr; }

// Gives sessions with these options our schemas of the packed operators in com.microsoft.
SPILLWAY_EXPORT Status RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) noexcept {
  const Text error = message_on_failure([&] {
    static std::mutex mutex;
    static auto& by_runtime = *new std::map<const OrtApiBase*, Schemas>;  // never freed, as a factory is not
    const Api api(*base, kOwnName);
    const std::lock_guard lock(mutex);
    const Schemas& schemas = by_runtime.try_emplace(base, api, Schemas::Domains::microsoft).first->second;
    for (OrtCustomOpDomain* domain : schemas.domains()) api(fn::AddCustomOpDomain, options, domain);
  });
  return status_of(error, *base);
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

Text spillway_count_operators(size_t* count) {
  return message_on_failure([&] { deliver(registry().size(), count); });
}

Text spillway_get_operator(size_t index, SpillwayOperator* result, size_t size) {
  return message_on_failure([&] {
    require(index < registry().size(), "there is no operator ", index);
    const ops::Operator& op = registry()[index];
    deliver({op.domain, op.name, op.first_version, op.last_version, op.on_cpu, op.on_gpu}, result, size);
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
             found->distinct_bytes, found->expert_bytes, found->resident_bytes, found->read_bytes,
             found->read_microseconds},
            statistics, size);
  });
}

Text spillway_simulate(const SpillwayScenario* scenario, size_t scenario_size, SpillwayForecast* forecast,
                       size_t size) {
  return message_on_failure([&] {
    require(scenario != nullptr, "the scenario is null");
    SpillwayScenario known{};
    std::memcpy(&known, scenario, std::min(scenario_size, sizeof known));
    deliver(forecast_of(known), forecast, size);
  });
}

Text spillway_measure_ceilings(int32_t device, SpillwayCeilings* ceilings, size_t size) {
  return message_on_failure([&] {
    const auto found =
        ops::measure_ceilings(device == SPILLWAY_DEVICE_CPU ? std::nullopt : std::optional(device));
    deliver({found.device_memory, found.upload, found.host_read, found.combined}, ceilings, size);
  });
}

}  // extern "C"
