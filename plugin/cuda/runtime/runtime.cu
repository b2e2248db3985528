#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "base/error.h"
#include "cuda/runtime/card.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {
namespace {

// Its bound on threads tells the host whether it was compiled with the warpgroup instructions.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(2 * kWarp) probe() {}
#else
__global__ void __launch_bounds__(kWarp) probe() {}
#endif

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
  if (status == cudaErrorStreamCaptureInvalidated) return;
  fail(what, " failed: ", cudaGetErrorString(static_cast<cudaError_t>(status)), advice(status));
}

const Properties& properties() {
  static std::mutex mutex;
  static std::map<int, Properties> known;
  const int device = current_device();
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
    return value;
  };
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, probe), "loading this build's kernels on the GPU");
  return known[device] = {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                          .architecture = compiled.ptxVersion,
                          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                          .has_warpgroups = compiled.maxThreadsPerBlock > kWarp};
}

void allow_shared_bytes(const void* kernel, int bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, int> limits;
  const std::lock_guard lock(mutex);
  int& limit = limits[{current_device(), kernel}];
  if (bytes <= limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  limit = bytes;
}

int current_device() {
  int device;
  check(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

// CUDA's runtime can only choose a device, which creates a context, so the driver restores the old one.
DeviceScope::DeviceScope(int device) {
  const bool is_current = current_device() == device;
  driver().get_context(&previous_);
  switched_ = !previous_ || !is_current;
  if (switched_) check(cudaSetDevice(device), "cudaSetDevice");
}

DeviceScope::~DeviceScope() {
  if (switched_) driver().set_context(previous_);
}

Owned<uint8_t> allocate_device(int64_t bytes, const char* purpose) {
  require_within_card(bytes, purpose);
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    out_of_memory(bytes, purpose);
  }
  check(status, "cudaMalloc");
  return own(static_cast<uint8_t*>(memory), cudaFree);
}

Owned<uint8_t> allocate_pinned(int64_t bytes, const char* purpose) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        concat("pinning ", bytes, " bytes of host memory for ", purpose).c_str());
  return own(static_cast<uint8_t*>(memory), cudaFreeHost);
}

Owned<CUstream_st> create_stream() {
  Stream stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return own(stream, cudaStreamDestroy);
}

void synchronize(Stream stream) { check(cudaStreamSynchronize(stream), "work on the GPU"); }

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusInvalidated;
  check(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

void copy(void* to, const void* from, int64_t bytes, Stream stream) {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
}

void copy_rows(void* to, int64_t to_pitch, const void* from, int64_t from_pitch, int64_t row_bytes,
               int64_t rows, Stream stream) {
  check(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, row_bytes, rows, cudaMemcpyDefault, stream),
        "a copy");
}

void clear(void* device_memory, int64_t bytes, Stream stream) {
  if (bytes > 0) check(cudaMemsetAsync(device_memory, 0, bytes, stream), "cudaMemsetAsync");
}

Event::Event(bool timed, bool sleeps) {
  const unsigned flags = (timed ? 0 : cudaEventDisableTiming) | (sleeps ? cudaEventBlockingSync : 0);
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreate");
  event_ = own(event, cudaEventDestroy);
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

void SideStream::run(Stream main, const std::function<void(Stream)>& aside,
                     const std::function<void()>& beside) {
  forked_.record(main);
  forked_.hold(stream_.get());
  // A broken capture takes in no other stream, whose work would then really run.
  if (is_capturing(main) != is_capturing(stream_.get())) {
    aside(main);
    return beside();
  }
  std::exception_ptr failure;
  try {
    aside(stream_.get());
    beside();
  } catch (...) {  // the work so far still uses its memory
    failure = std::current_exception();
  }
  finished_.record(stream_.get());
  finished_.hold(main);
  if (failure) std::rethrow_exception(failure);
}

std::string describe(const Fault& fault) {
  switch (fault.code) {
    case Fault::doorbell_deadline:
      return concat("the host did not serve missed experts within ", fault.value,
                    " ms (ep.spillway.doorbell_deadline_ms, or the limit of a card that drives a display)");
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
