// GPU memory for the Python package's engine, which moves single pages of its caches. ONNX Runtime can only
// copy whole tensors. These functions are private to that package, and so are not in spillway.h.
#include "base/progress.h"
#include "cuda/onnx/rearrange.h"
#include "cuda/runtime/card.h"
#include "cuda/runtime/devices.h"
#include "cuda/runtime/sparse_memory.h"
#include "ort/entry_point.h"
#include "ort/run_inputs.h"
#include "spillway.h"

using namespace spillway;
using namespace spillway::ort;

namespace {

struct Buffer {
  cuda::Owned<uint8_t> on_host;
  std::optional<cuda::SparseMemory> on_device;
};

struct RunInputs {
  void* to = nullptr;
  std::string bytes;
};
thread_local RunInputs run_inputs;

template <class Body>
Text finish_on_gpu(int device, const Body& body) {
  return message_on_failure([&] {
    const cuda::DeviceScope scope(device);
    body(cuda::thread_stream());
    cuda::synchronize(cuda::thread_stream());
  });
}

}  // namespace

void spillway::ort::send_run_inputs(cuda::Stream stream) {
  if (void* const to = std::exchange(run_inputs.to, nullptr))
    cuda::copy(to, run_inputs.bytes.data(), std::ssize(run_inputs.bytes), stream);
}

extern "C" {

// A buffer of the device counts against the budget of `group`, and if `sparse` starts without memory. Pinned
// memory has the same address on the host and on the device. `owner` is for the next two.
SPILLWAY_EXPORT Text spillway_private_allocate(int32_t device, int64_t bytes, int32_t pinned, int32_t sparse,
                                               Text group, int64_t limit, Text purpose, void** owner,
                                               void** address) {
  return message_on_failure([&] {
    const cuda::DeviceScope scope(device);
    auto buffer = std::make_unique<Buffer>();
    if (pinned) {
      *address = (buffer->on_host = cuda::allocate_pinned(bytes, purpose)).get();
    } else {
      *address = buffer->on_device.emplace(Budget::open(device, group, limit), bytes, purpose, sparse).data();
    }
    *owner = buffer.release();
  });
}

SPILLWAY_EXPORT Text spillway_private_free(void* owner) {
  delete static_cast<Buffer*>(owner);
  return nullptr;
}

// Of a sparse buffer, `rows` runs of `bytes` have memory from now on, and the rest need not.
SPILLWAY_EXPORT Text spillway_private_hold(int32_t device, void* owner, int64_t pitch, int64_t bytes,
                                           int64_t rows) {
  return message_on_failure([&] {
    const cuda::DeviceScope scope(device);
    std::vector<cuda::SparseMemory::Range> ranges;
    for (int64_t row = 0; row < rows && bytes > 0; ++row)
      ranges.push_back({row * pitch, row * pitch + bytes});
    static_cast<Buffer*>(owner)->on_device->hold(ranges);
  });
}

// Else a sparse buffer has all its memory from the start.
SPILLWAY_EXPORT Text spillway_private_maps_pages(int32_t device, int32_t* result) {
  return message_on_failure([&] {
    const cuda::DeviceScope scope(device);
    *result = cuda::card().maps_pages;
  });
}

// For the sessions that the calling thread opens from now on. Null ends that.
SPILLWAY_EXPORT Text spillway_private_watch_loading(ProgressCallback callback) {
  on_progress = callback;
  return nullptr;
}

// `rows` runs of `bytes`. One run may be in any kind of memory, and several in any that the GPU can reach.
// CUDA's own copy of rows refuses a sparse buffer.
SPILLWAY_EXPORT Text spillway_private_copy(int32_t device, void* to, int64_t to_pitch, const void* from,
                                           int64_t from_pitch, int64_t bytes, int64_t rows) {
  return finish_on_gpu(device, [&](cuda::Stream stream) {
    if (rows == 1) return cuda::copy(to, from, bytes, stream);
    cuda::Walk walk;
    walk.wrap(bytes, {1, 1});
    walk.wrap(rows, {from_pitch, to_pitch});
    cuda::copy_strided(to, from, 1, walk, stream);
  });
}

// The calling thread's next run on a GPU begins with this copy. A null `to` takes that back.
SPILLWAY_EXPORT Text spillway_private_write_before_run(void* to, const char* from, int64_t bytes) {
  return message_on_failure([&] { run_inputs.bytes.assign(from, bytes), run_inputs.to = to; });
}

SPILLWAY_EXPORT Text spillway_private_clear(int32_t device, void* address, int64_t bytes) {
  return finish_on_gpu(device, [&](cuda::Stream stream) { cuda::clear(address, bytes, stream); });
}

}  // extern "C"
