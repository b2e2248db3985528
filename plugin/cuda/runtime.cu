#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "base/error.h"
#include "cuda/launch.cuh"

namespace spillway::cuda {
namespace {

__global__ void probe() {}

// The architecture that this device's kernels were compiled for, which may be older than the device.
int compiled_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe), "loading this build's kernels on the GPU");
  return attributes.ptxVersion;
}

const char* advice(int status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
      return "; this build of Spillway is for other GPUs: install the release wheel, or build on this "
             "machine";
    case cudaErrorUnsupportedPtxVersion:
      return "; the NVIDIA driver is older than the CUDA that built Spillway: update the driver";
    default:
      return "";
  }
}

}  // namespace

void check(int status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail(what, " failed: ", cudaGetErrorString(static_cast<cudaError_t>(status)), advice(status));
}

const Properties& properties() {
  static std::mutex mutex;
  static std::map<int, Properties> known;
  int device;
  check(cudaGetDevice(&device), "cudaGetDevice");
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
    return value;
  };
  return known[device] = {attribute(cudaDevAttrMultiProcessorCount), compiled_architecture(),
                          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

MemoryCapacity memory_capacity() {
  size_t free, total;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return {static_cast<int64_t>(total), static_cast<int64_t>(free)};
}

DeviceScope::DeviceScope(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "cudaGetDevice");
  if (previous_ != device_) check(cudaSetDevice(device_), "cudaSetDevice");
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

Owned<uint8_t> allocate_device(int64_t bytes, const char* purpose) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("out of device memory: ", bytes, " bytes are needed for ", purpose, " and ", memory_capacity().free,
         " are free");
  }
  check(status, "cudaMalloc");
  return {static_cast<uint8_t*>(memory), [](uint8_t* data) { cudaFree(data); }};
}

Owned<uint8_t> allocate_pinned(int64_t bytes, const char* purpose) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        concat("pinning ", bytes, " bytes of host memory for ", purpose).c_str());
  return {static_cast<uint8_t*>(memory), [](uint8_t* data) { cudaFreeHost(data); }};
}

Owned<const uint8_t> register_mapping(const uint8_t* start, int64_t bytes) {
  const unsigned flags = cudaHostRegisterReadOnly | cudaHostRegisterMapped | cudaHostRegisterPortable;
  check(cudaHostRegister(const_cast<uint8_t*>(start), bytes, flags),
        "registering the experts' file with CUDA");
  Owned<const uint8_t> registered(
      start, [](const uint8_t* data) { cudaHostUnregister(const_cast<uint8_t*>(data)); });
  void* address;
  check(cudaHostGetDevicePointer(&address, const_cast<uint8_t*>(start), 0), "cudaHostGetDevicePointer");
  require(address == start, "this GPU cannot read registered memory at the host's addresses");
  return registered;
}

Owned<CUstream_st> create_stream() {
  Stream stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return {stream, [](Stream old) { cudaStreamDestroy(old); }};
}

void synchronize(Stream stream) { check(cudaStreamSynchronize(stream), "work on the GPU"); }

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

void copy(void* to, const void* from, int64_t bytes, Stream stream) {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
}

void copy_rows(void* to, int64_t pitch, const void* from, int64_t row_bytes, int64_t rows, Stream stream) {
  check(cudaMemcpy2DAsync(to, pitch, from, row_bytes, row_bytes, rows, cudaMemcpyDefault, stream), "a copy");
}

void clear(void* device_memory, int64_t bytes, Stream stream) {
  if (bytes > 0) check(cudaMemsetAsync(device_memory, 0, bytes, stream), "cudaMemsetAsync");
}

Event::Event(bool timed) : event_(nullptr, [](cudaEvent_t old) { cudaEventDestroy(old); }) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
        "cudaEventCreate");
  event_.reset(event);
}

void Event::record(Stream stream) { check(cudaEventRecord(event_.get(), stream), "cudaEventRecord"); }
void Event::hold(Stream stream) const {
  check(cudaStreamWaitEvent(stream, event_.get()), "cudaStreamWaitEvent");
}
void Event::wait() const { check(cudaEventSynchronize(event_.get()), "work on the GPU"); }

bool Event::done() const {
  const cudaError_t status = cudaEventQuery(event_.get());
  if (status != cudaErrorNotReady) check(status, "work on the GPU");
  return status == cudaSuccess;
}

double Event::seconds_since(const Event& start) const {
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, start.event_.get(), event_.get()), "cudaEventElapsedTime");
  return milliseconds * 1e-3;
}

std::string describe(const Fault& fault) {
  switch (fault.code) {
    case Fault::doorbell_deadline:
      return concat("the host did not serve missed experts within ", fault.value,
                    " ms (ep.spillway.doorbell_deadline_ms)");
    case Fault::index_out_of_range:
      return concat("index ", fault.value,
                    " is out of range (of a gather or scatter, of an embedding, or among pages, slots or "
                    "tokens), or repeated in a selection of keys");
    case Fault::sequence_length:
      return concat("a length or offset of a sequence is ", fault.value,
                    ", which does not fit the tokens, the cache or the bias");
    case Fault::position:
      return concat("position ", fault.value, " is outside the rotary tables");
    case Fault::division_by_zero:
      return concat("the integer ", fault.value, " is divided by zero (in Div or Mod)");
    default:
      return {};
  }
}

}  // namespace spillway::cuda
