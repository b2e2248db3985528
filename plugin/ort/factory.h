// Offers devices to the runtime and creates a provider for each session.
// The CPU and the GPUs have a factory each, since only the GPUs bring allocators and streams.
#pragma once

#include "ort/provider.h"
#include "ort/schemas.h"

namespace spillway::ort {

using HardwareList = std::span<const OrtHardwareDevice* const>;

class Factory : public OrtEpFactory {
 public:
  virtual ~Factory() = default;

  const Api api;

 protected:
  explicit Factory(const Api& runtime);

  // `ordinal` is CUDA's, or SPILLWAY_DEVICE_CPU. The runtime owns the result once `offer` returns it.
  OrtEpDevice* create_device(const OrtHardwareDevice* hardware, int ordinal, const std::string& name);

 private:
  virtual std::vector<OrtEpDevice*> offer(HardwareList hardware, size_t room) = 0;
  virtual std::shared_ptr<Provider> make_provider(int ordinal, Settings settings) = 0;

  void get_supported_devices(const OrtHardwareDevice* const* hardware, size_t hardware_count,
                             OrtEpDevice** devices, size_t room, size_t* count);
  void create_provider(const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* metadata, size_t count,
                       const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** provider);
  void count_domains(size_t* count) { *count = schemas_.domains().size(); }
  void get_domains(OrtCustomOpDomain** domains, size_t count);
  void get_capacity(const OrtEpDevice* device, MemoryType type, uint64_t* total, uint64_t* free);
  int read_ordinal(const OrtKeyValuePairs* metadata) const;

  Schemas schemas_;
};

std::unique_ptr<Factory> make_cpu_factory(const Api& api);
std::unique_ptr<Factory> make_gpu_factory(const Api& api, const Log& log);  // null where there is no GPU

}  // namespace spillway::ort
