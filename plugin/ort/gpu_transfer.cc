#include "ort/gpu_transfer.h"

#include "cuda/runtime/devices.h"
#include "cuda/runtime/memory.h"
#include "ops/contract/toolkit.h"
#include "ort/context.h"
#include "ort/loader.h"

namespace spillway::ort {
namespace {

thread_local bool copy_failed = false;

bool is_device_memory(const Api& api, const OrtMemoryDevice* memory) {
  return api(fn::MemoryDevice_GetDeviceType, memory) == DeviceType::gpu &&
         api(fn::MemoryDevice_GetVendorId, memory) == kNvidia &&
         api(fn::MemoryDevice_GetMemoryType, memory) == MemoryType::standard;
}

bool is_host_memory(const Api& api, const OrtMemoryDevice* memory) {
  return api(fn::MemoryDevice_GetDeviceType, memory) == DeviceType::cpu ||
         api(fn::MemoryDevice_GetMemoryType, memory) == MemoryType::host_accessible;
}

cuda::Stream handle_of(const Api& api, OrtSyncStream* stream) {
  return static_cast<cuda::Stream>(api(fn::SyncStream_GetHandle, stream));
}

// When this returns the host side may be read or reused.
// A replay would use the same host address, which the runtime frees when the first run ends.
void copy_with_host(void* to, const void* from, int64_t bytes, cuda::Stream stream) {
  require(!cuda::is_capturing(stream),
          "a CUDA graph cannot copy to or from the host: with enable_cuda_graph, bind inputs and outputs to "
          "GPU memory, or set the run entry gpu_graph_id to -1");
  cuda::copy(to, from, bytes, stream);
  cuda::synchronize(stream);
}

struct HostCopy final : ops::Kernel {
  explicit HostCopy(const ops::Node&) {}

  void run(ops::Context& context) override {
    const ops::Tensor input = context.input(0);
    require(size_of(input.type) > 0, "cannot copy a tensor of ", input.type);
    copy_with_host(context.output(0, input.shape).data, input.data, input.bytes(), context.stream());
  }
};

// Every tensor keeps its allocator alive, and with it the memory, also after its session has gone.
struct Allocator : OrtAllocator {
  Allocator(const OrtMemoryInfo* description, std::shared_ptr<Memory> source, Log log_failure)
      : OrtAllocator{kNewestVersion},
        info(description),
        memory(std::move(source)),
        log(std::move(log_failure)) {
    Alloc = [](OrtAllocator* self, size_t bytes) -> void* {
      try {
        return static_cast<Allocator*>(self)->memory->allocate(narrow<int64_t>(bytes, "a tensor's size"));
      } catch (...) {
        note_failed_allocation(Api::current_message());
        if (const Log& report = static_cast<Allocator*>(self)->log)
          report(Severity::error, Api::current_message());
        return nullptr;
      }
    };
    Free = [](OrtAllocator* self, void* block) { static_cast<Allocator*>(self)->memory->release(block); };
    Info = [](const OrtAllocator* self) { return static_cast<const Allocator*>(self)->info; };
  }

  const OrtMemoryInfo* info;
  std::shared_ptr<Memory> memory;
  Log log;  // may be empty
};

struct Notification : OrtSyncNotificationImpl {
  Notification(const Api& runtime, int device, cuda::Stream source)
      : OrtSyncNotificationImpl{kNewestVersion}, api(runtime), ordinal(device), producer(source) {
    Release = [](OrtSyncNotificationImpl* self) { delete static_cast<Notification*>(self); };
    connect<&Notification::activate>(Activate);
    connect<&Notification::wait_on_device>(WaitOnDevice);
    connect<&Notification::wait_on_host>(WaitOnHost);
  }

  // Nothing runs during a capture, and all that a host node can consume then was computed on the host.
  void activate() {
    const cuda::DeviceScope scope(ordinal);
    if (!cuda::is_capturing(producer)) event.record(producer);
  }

  void wait_on_host() {
    const cuda::DeviceScope scope(ordinal);
    event.wait();
  }

  // The consumer is null where it is a node on the CPU.
  void wait_on_device(OrtSyncStream* consumer) {
    if (!consumer) return wait_on_host();
    const cuda::DeviceScope scope(ordinal);
    if (const cuda::Stream stream = handle_of(api, consumer); stream != producer) event.hold(stream);
  }

  const Api api;
  const int ordinal;
  const cuda::Stream producer;
  cuda::Event event;
};

struct SyncStream : OrtSyncStreamImpl {
  SyncStream(const Api& runtime, int device, std::shared_ptr<CUstream_st> handle, bool sessions)
      : OrtSyncStreamImpl{kNewestVersion},
        api(runtime),
        ordinal(device),
        stream(std::move(handle)),
        of_session(sessions) {
    Release = release;
    GetHandle = [](OrtSyncStreamImpl* self) -> void* { return static_cast<SyncStream*>(self)->stream.get(); };
    connect<&SyncStream::create_notification>(CreateNotification);
    connect<&SyncStream::flush>(Flush);
    OnSessionRunEnd = [](OrtSyncStreamImpl*) -> Status { return nullptr; };
  }

  static void release(OrtSyncStreamImpl* self) { delete static_cast<SyncStream*>(self); }

  void create_notification(OrtSyncNotificationImpl** notification) {
    const cuda::DeviceScope scope(ordinal);
    *notification = new Notification(api, ordinal, stream.get());
  }

  void flush() {
    const cuda::DeviceScope scope(ordinal);
    if (!cuda::is_capturing(stream.get())) cuda::synchronize(stream.get());
  }

  const Api api;
  const int ordinal;
  const std::shared_ptr<CUstream_st> stream;
  const bool of_session;
};

struct Transfer : OrtDataTransferImpl {
  explicit Transfer(const Api& runtime) : OrtDataTransferImpl{kNewestVersion}, api(runtime) {
    Release = [](OrtDataTransferImpl* self) { delete static_cast<Transfer*>(self); };
    CanCopy = [](const OrtDataTransferImpl* self, const OrtMemoryDevice* from, const OrtMemoryDevice* to) {
      return static_cast<const Transfer*>(self)->can_copy(from, to);
    };
    connect<&Transfer::copy_tensors>(CopyTensors);
  }

  bool is_ours(const OrtMemoryDevice* memory) const {
    return api(fn::MemoryDevice_GetVendorId, memory) == kNvidia;
  }

  bool can_copy(const OrtMemoryDevice* from, const OrtMemoryDevice* to) const {
    return (is_ours(from) && (is_ours(to) || is_host_memory(api, to))) ||
           (is_ours(to) && is_host_memory(api, from));
  }

  void copy_tensors(const OrtValue** from, OrtValue** to, OrtSyncStream** streams, size_t count) {
    copy_failed = true;
    for (size_t i = 0; i < count; ++i) copy(from[i], to[i], streams ? streams[i] : nullptr);
    copy_failed = false;
  }

  void copy(const OrtValue* from, const OrtValue* to, OrtSyncStream* given) const {
    const size_t bytes = api.get(fn::GetTensorSizeInBytes, from),
                 room = api.get(fn::GetTensorSizeInBytes, to);
    require(bytes == room, "cannot copy a tensor of ", bytes, " bytes to one of ", room);
    if (bytes == 0) return;
    const OrtMemoryDevice *source = api(fn::Value_GetMemoryDevice, from),
                          *target = api(fn::Value_GetMemoryDevice, to);
    const int ordinal = ordinal_of(api, is_ours(target) ? target : source);
    const cuda::DeviceScope scope(ordinal);
    const cuda::Stream stream = given ? handle_of(api, given) : cuda::thread_stream();
    void *written = data_of(api, to), *read = data_of(api, from);
    const bool uploads = is_device_memory(api, target);
    if (uploads && is_ours(source) && (is_device_memory(api, source) || is_waited_for(given))) {
      cuda::copy(written, read, bytes, stream);
      if (!given) cuda::synchronize(stream);
    } else if (!uploads || given || !Loader::upload(ordinal, written, read, bytes)) {
      copy_with_host(written, read, bytes, stream);
    }
  }

  bool is_waited_for(const OrtSyncStream* stream) const {
    const OrtSyncStreamImpl* ours = stream ? api(fn::SyncStream_GetImpl, stream) : nullptr;
    return ours && ours->Release == SyncStream::release && !static_cast<const SyncStream*>(ours)->of_session;
  }

  const Api api;
};

}  // namespace

int ordinal_of(const Api& api, const OrtMemoryDevice* memory) {
  return static_cast<int>(api(fn::MemoryDevice_GetDeviceId, memory));
}

OrtAllocator* create_allocator(const Api& api, const OrtMemoryInfo* info,
                               std::shared_ptr<Memory> device_memory, Log log_failure) {
  const OrtMemoryDevice* kind = api(fn::MemoryInfo_GetMemoryDevice, info);
  return new Allocator(
      info,
      is_device_memory(api, kind) ? std::move(device_memory) : cuda::pinned_memory(ordinal_of(api, kind)),
      std::move(log_failure));
}

void release_allocator(OrtAllocator* allocator) noexcept { delete static_cast<Allocator*>(allocator); }

OrtDataTransferImpl* create_transfer(const Api& api) { return new Transfer(api); }

OrtSyncStreamImpl* wrap_stream(const Api& api, int ordinal, std::shared_ptr<CUstream_st> stream,
                               bool of_session) {
  return new SyncStream(api, ordinal, std::move(stream), of_session);
}

bool take_copy_failure() { return std::exchange(copy_failed, false); }

void add_host_copies(std::vector<ops::Operator>& list) {
  list.push_back(ops::with_kernel<HostCopy>({.domain = "", .name = "MemcpyFromHost", .host_inputs = {0}}));
  list.push_back(ops::with_kernel<HostCopy>({.domain = "", .name = "MemcpyToHost", .host_outputs = {0}}));
}

}  // namespace spillway::ort
