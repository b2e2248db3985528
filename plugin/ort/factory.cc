#include "ort/factory.h"

#include <algorithm>

#include "spillway.h"

namespace spillway::ort {
namespace {

constexpr Text kOrdinalKey = "cuda_device_id";

class CpuFactory final : public Factory {
 public:
  explicit CpuFactory(const Api& runtime) : Factory(runtime) {}

 private:
  std::vector<OrtEpDevice*> offer(HardwareList hardware, size_t room) override {
    for (const OrtHardwareDevice* device : hardware) {
      if (room > 0 && api(fn::HardwareDevice_Type, device) == DeviceType::cpu) {
        return {create_device(device, SPILLWAY_DEVICE_CPU, "CPU")};
      }
    }
    return {};
  }

  std::shared_ptr<Provider> make_provider(int, Settings settings) override {
    return make_cpu_provider(api, std::move(settings));
  }
};

template <class... Parameters>
Status create_nothing(OrtEpFactory*, Parameters...) {
  return nullptr;  // the runtime starts the result as null
}

}  // namespace

Factory::Factory(const Api& runtime)
    : OrtEpFactory{kNewestVersion}, api(runtime), schemas_(api, Schemas::Domains::ours) {
  GetName = [](const OrtEpFactory* self) { return static_cast<const Factory*>(self)->api.provider_name(); };
  GetVendor = [](const OrtEpFactory*) { return "Spillway"; };
  GetVendorId = [](const OrtEpFactory*) { return uint32_t{0}; };
  GetVersion = [](const OrtEpFactory*) { return SPILLWAY_VERSION; };
  connect<&Factory::get_supported_devices>(GetSupportedDevices);
  connect<&Factory::create_provider>(CreateEp);
  ReleaseEp = [](OrtEpFactory*, OrtEp* provider) { Provider::release(provider); };
  CreateDataTransfer = create_nothing;
  IsStreamAware = [](const OrtEpFactory*) { return false; };
  connect<&Factory::count_domains>(GetNumCustomOpDomains);
  connect<&Factory::get_domains>(GetCustomOpDomains);
  connect<&Factory::get_capacity>(GetDeviceMemoryCapacity);
}

OrtEpDevice* Factory::create_device(const OrtHardwareDevice* hardware, int ordinal, const std::string& name) {
  Entries metadata{{"device_name", name}};
  if (ordinal != SPILLWAY_DEVICE_CPU) metadata[kOrdinalKey] = std::to_string(ordinal);
  // The runtime's own pool takes a thread for each core of the machine, unless it is told a number.
  if (const int cores = os::usable_cores(); cores < os::installed_cores())
    metadata["core_limit"] = std::to_string(cores);
  return api.get(fn::CreateEpDevice, this, hardware, api.write(metadata).get(), nullptr);
}

int Factory::read_ordinal(const OrtKeyValuePairs* metadata) const {
  const Text ordinal = api(fn::GetKeyValue, metadata, kOrdinalKey);
  return ordinal ? std::stoi(ordinal) : SPILLWAY_DEVICE_CPU;
}

void Factory::get_supported_devices(const OrtHardwareDevice* const* hardware, size_t hardware_count,
                                    OrtEpDevice** devices, size_t room, size_t* count) {
  *count = std::ranges::copy(offer({hardware, hardware_count}, room), devices).out - devices;
}

void Factory::create_provider(const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* metadata,
                              size_t count, const OrtSessionOptions* options, const OrtLogger* logger,
                              OrtEp** provider) {
  require(count == 1, "a Spillway session runs on one device; ", count, " were given");
  *provider = make_provider(read_ordinal(metadata[0]), read_settings(api, options, logger))->retain();
}

void Factory::get_domains(OrtCustomOpDomain** domains, size_t count) {
  const auto all = schemas_.domains();
  std::copy_n(all.begin(), std::min(count, all.size()), domains);
}

void Factory::get_capacity(const OrtEpDevice* device, MemoryType type, uint64_t* total, uint64_t* free) {
  const int ordinal =
      type == MemoryType::standard ? read_ordinal(api(fn::EpDevice_EpMetadata, device)) : SPILLWAY_DEVICE_CPU;
  SpillwayMemory memory;
  if (const Text error = spillway_get_memory(ordinal, &memory, sizeof memory)) fail(error);
  if (total) *total = memory.total_bytes;
  if (free) *free = memory.free_bytes;
}

std::unique_ptr<Factory> make_cpu_factory(const Api& api) { return std::make_unique<CpuFactory>(api); }

}  // namespace spillway::ort
