// The factory of the GPUs. Offering a GPU creates no CUDA context; its first use does.
#include <strings.h>

#include "cuda/runtime/devices.h"
#include "cuda/runtime/memory.h"
#include "ort/factory.h"
#include "ort/gpu_transfer.h"

namespace spillway::ort {
namespace {

class GpuFactory final : public Factory {
 public:
  GpuFactory(const Api& runtime, std::vector<cuda::DeviceInfo> gpus, Log log)
      : Factory(runtime), gpus_(std::move(gpus)), log_(std::move(log)) {
    connect<&GpuFactory::create_shared_allocator>(CreateAllocator);
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) { release_allocator(allocator); };
    connect<&GpuFactory::create_data_transfer>(CreateDataTransfer);
    IsStreamAware = [](const OrtEpFactory*) { return true; };
    connect<&GpuFactory::create_stream>(CreateSyncStreamForDevice);
  }

 private:
  std::vector<OrtEpDevice*> offer(HardwareList hardware, size_t room) override {
    std::vector<OrtEpDevice*> devices;
    for (const cuda::DeviceInfo& gpu : gpus_) {
      if (devices.size() == room) {
        log_(Severity::warning,
             concat("the runtime lists ", room, " GPUs; choose them with CUDA_VISIBLE_DEVICES"));
        break;
      }
      OrtEpDevice* device = create_device(find_or_create_hardware(hardware, gpu), gpu.ordinal, gpu.name);
      add_memory(device, "Cuda", gpu.ordinal, MemoryType::standard);
      add_memory(device, "CudaPinned", gpu.ordinal, MemoryType::host_accessible);
      devices.push_back(device);
    }
    return devices;
  }

  // The runtime finds GPUs through sysfs, which containers and WSL often hide.
  const OrtHardwareDevice* find_or_create_hardware(HardwareList hardware, const cuda::DeviceInfo& gpu) {
    for (const OrtHardwareDevice* device : hardware) {
      const std::string bus = api.read(api(fn::HardwareDevice_Metadata, device))["pci_bus_id"];
      if (strcasecmp(bus.c_str(), gpu.pci_bus_id.c_str()) == 0) return device;
    }
    const auto metadata = api.write({{"pci_bus_id", gpu.pci_bus_id}, {"Discrete", "1"}});
    hardware_.push_back(api.make(fn::CreateHardwareDevice, fn::ReleaseHardwareDevice, DeviceType::gpu,
                                 kNvidia, gpu.ordinal, "NVIDIA", metadata.get()));
    return hardware_.back().get();
  }

  // Names, vendor and alignment are those by which other libraries look up CUDA memory.
  void add_memory(OrtEpDevice* device, Text name, int ordinal, MemoryType type) {
    constexpr size_t kAlignment = 0;
    constexpr int kDeviceAllocator = 0;
    memories_.push_back(api.make(fn::CreateMemoryInfo_V2, fn::ReleaseMemoryInfo, name, DeviceType::gpu,
                                 kNvidia, ordinal, type, kAlignment, kDeviceAllocator));
    api(fn::EpDevice_AddAllocatorInfo, device, memories_.back().get());
  }

  std::shared_ptr<Provider> make_provider(int ordinal, Settings settings) override {
    return make_gpu_provider(api, ordinal, std::move(settings));
  }

  // For tensors that the application makes outside any session. Only the log tells it of a failure at once.
  void create_shared_allocator(const OrtMemoryInfo* info, const OrtKeyValuePairs*, OrtAllocator** allocator) {
    const int ordinal = ordinal_of(api, api(fn::MemoryInfo_GetMemoryDevice, info));
    *allocator = create_allocator(api, info, cuda::uncached_memory(ordinal), log_);
  }

  void create_data_transfer(OrtDataTransferImpl** transfer) { *transfer = create_transfer(api); }

  void create_stream(const OrtMemoryDevice* memory, const OrtKeyValuePairs*, OrtSyncStreamImpl** stream) {
    const int ordinal = ordinal_of(api, memory);
    const cuda::DeviceScope scope(ordinal);
    *stream = wrap_stream(api, ordinal, cuda::create_stream(), false);
  }

  const std::vector<cuda::DeviceInfo> gpus_;
  const Log log_;
  std::vector<Handle<OrtHardwareDevice>> hardware_;
  std::vector<Handle<OrtMemoryInfo>> memories_;
};

}  // namespace

std::unique_ptr<Factory> make_gpu_factory(const Api& api, const Log& log) {
  auto gpus = cuda::usable_devices(log);
  return gpus.empty() ? nullptr : std::make_unique<GpuFactory>(api, std::move(gpus), log);
}

}  // namespace spillway::ort
