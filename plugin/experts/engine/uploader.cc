#include "experts/engine/uploader.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace spillway::offload {

Uploader::Uploader(const HostStore& store, int64_t staging_bytes)
    : store_(store), buffer_bytes_(staging_bytes / std::ssize(buffers_)) {}

void Uploader::drain() noexcept {
  batch_ = {};
  try {
    cuda::synchronize(stream());
  } catch (const Error&) {  // a device that has failed copies no more
  }
}

void Uploader::send(int layer, int expert, const uint8_t* copy, uint8_t* slot) {
  const SlotLayout& layout = store_.layout(layer);
  if (copy) {
    batch_.add(slot, copy, layout.bytes);
  } else {
    for (const Strip& strip : layout)
      batch_.add(slot + strip.offset, store_.strip_of(layer, strip, expert), strip.bytes);
  }
  uploaded_bytes_ += store_.layer(layer).expert_bytes();
}

void Uploader::stage(int layer, int expert, const uint8_t* copy, uint8_t* slot, Parallel* parallel) {
  flush();  // so that the link works meanwhile, and nothing is left in the batch if a read fails
  const int64_t bytes = store_.layout(layer).bytes;
  for (int64_t begin = 0; begin < bytes; begin += buffer_bytes_) {
    Buffer& buffer = buffers_[turn_++ % std::size(buffers_)];
    if (!buffer.bytes) buffer.bytes = cuda::allocate_pinned(buffer_bytes_, "staging experts");
    const int64_t size = std::min(bytes - begin, buffer_bytes_);
    buffer.sent.wait();
    if (!copy) {
      store_.read(layer, expert, begin, begin + size, buffer.bytes.get(), parallel);
    } else if (!parallel) {
      std::memcpy(buffer.bytes.get(), copy + begin, size);
    } else {
      parallel->for_each_piece(size, [&](int64_t first, int64_t end) {
        std::memcpy(buffer.bytes.get() + first, copy + begin + first, end - first);
      });
    }
    cuda::copy(slot + begin, buffer.bytes.get(), size, stream());
    buffer.sent.record(stream());
  }
  uploaded_bytes_ += store_.layer(layer).expert_bytes();
}

}  // namespace spillway::offload
