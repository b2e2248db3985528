// The GPUs that CUDA shows to this process.
#pragma once

#include <vector>

#include "base/log.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

struct DeviceInfo {
  int ordinal;
  std::string name;
  std::string pci_bus_id;  // as in 0000:3b:00.0, in either letter case
};

// Logs why it leaves a GPU out, or finds none. Creates no context.
std::vector<DeviceInfo> usable_devices(const Log& log);

std::string current_device_name();

// The calling thread's own stream on the current device.
Stream thread_stream();

}  // namespace spillway::cuda
