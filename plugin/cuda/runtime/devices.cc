#include "cuda/runtime/devices.h"

#include <cuda_runtime_api.h>

#include "base/error.h"

namespace spillway::cuda {
namespace {

DeviceInfo inspect(int ordinal) {
  cudaDeviceProp device;
  check(cudaGetDeviceProperties(&device, ordinal), "cudaGetDeviceProperties");
  require(device.major >= 8, device.name, " has compute capability ", device.major, ".", device.minor,
          ", and 8.0 is needed");
  char bus[32];
  check(cudaDeviceGetPCIBusId(bus, sizeof bus, ordinal), "cudaDeviceGetPCIBusId");
  return {ordinal, device.name, bus};
}

std::string why_none(cudaError_t status, int driver) {
  if (driver == 0) return "there is no NVIDIA driver";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return concat("the NVIDIA driver is for CUDA ", driver / 1000, ".", driver % 1000 / 10,
                "; update it to one for CUDA ", CUDART_VERSION / 1000);
}

}  // namespace

std::vector<DeviceInfo> usable_devices(const Log& log) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    int driver = 0;  // stays 0 where none is installed
    cudaDriverGetVersion(&driver);
    const bool expected = driver == 0 || status == cudaErrorNoDevice;
    log(expected ? Severity::info : Severity::warning,
        concat("no GPU is offered: ", why_none(status, driver)));
    return {};
  }
  std::vector<DeviceInfo> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    try {
      devices.push_back(inspect(ordinal));
    } catch (const Error& error) {
      log(Severity::warning, concat("GPU ", ordinal, " is not offered: ", error.what()));
    }
  }
  return devices;
}

std::string current_device_name() {
  cudaDeviceProp device;
  check(cudaGetDeviceProperties(&device, current_device()), "cudaGetDeviceProperties");
  return device.name;
}

Stream thread_stream() { return cudaStreamPerThread; }

}  // namespace spillway::cuda
