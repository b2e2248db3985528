// GPU memory for the Python package's engine, which moves single pages of its caches. ONNX Runtime can only
// copy whole tensors. These functions are private to that package, and so are not in spillway.h.
#include <algorithm>

#include "cuda/runtime/devices.h"
#include "cuda/runtime/runtime.h"
#include "ort/entry_point.h"
#include "spillway.h"

using namespace spillway;
using namespace spillway::ort;

namespace {

template <class Body>
Text finish_on_gpu(int device, const Body& body) {
  return message_on_failure([&] {
    const cuda::DeviceScope scope(device);
    body(cuda::thread_stream());
    cuda::synchronize(cuda::thread_stream());
  });
}

}  // namespace

extern "C" {

// Pinned memory has the same address on the host and on the device. `owner` is for `spillway_private_free`.
SPILLWAY_EXPORT Text spillway_private_allocate(int32_t device, int64_t bytes, int32_t pinned, Text purpose,
                                               void** owner, void** address) {
  return message_on_failure([&] {
    const cuda::DeviceScope scope(device);
    auto* memory =
        new cuda::Owned<uint8_t>((pinned ? cuda::allocate_pinned : cuda::allocate_device)(bytes, purpose));
    *owner = memory;
    *address = memory->get();
  });
}

SPILLWAY_EXPORT Text spillway_private_free(void* owner) {
  delete static_cast<cuda::Owned<uint8_t>*>(owner);
  return nullptr;
}

// `rows` runs of `bytes`, between any two kinds of memory.
SPILLWAY_EXPORT Text spillway_private_copy(int32_t device, void* to, int64_t to_pitch, const void* from,
                                           int64_t from_pitch, int64_t bytes, int64_t rows) {
  return finish_on_gpu(device, [&](cuda::Stream stream) {
    const bool at_once = rows > 1 && std::max(to_pitch, from_pitch) <= INT32_MAX;  // CUDA's limit
    if (at_once) return cuda::copy_rows(to, to_pitch, from, from_pitch, bytes, rows, stream);
    for (int64_t row = 0; row < rows; ++row) {
      cuda::copy(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch,
                 bytes, stream);
    }
  });
}

SPILLWAY_EXPORT Text spillway_private_clear(int32_t device, void* address, int64_t bytes) {
  return finish_on_gpu(device, [&](cuda::Stream stream) { cuda::clear(address, bytes, stream); });
}

}  // extern "C"
