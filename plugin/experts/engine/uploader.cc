#include "experts/engine/uploader.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace spillway::offload {

Uploader::Uploader(HostStore& store, int64_t staging_bytes)
    : store_(store), buffer_bytes_(staging_bytes / std::ssize(buffers_)) {}

void Uploader::drain() noexcept {
  try {
    cuda::synchronize(stream());
  } catch (const Error&) {  // a device that has failed copies no more
  }
}

void Uploader::expose() {
  // A page can be registered only once, so tensors that share one are registered together.
  const uintptr_t page = os::page_size();
  std::map<uintptr_t, uintptr_t> ranges;
  for (const HostStore::Tensor& tensor : store_.tensors()) {
    const auto start = reinterpret_cast<uintptr_t>(tensor.data);
    if (!tensor.file) continue;
    uintptr_t& end = ranges[start / page * page];
    end = std::max(end, round_up(start + tensor.bytes, page));
  }
  std::vector<cuda::Owned<const uint8_t>> registered;
  for (auto range = ranges.begin(); range != ranges.end();) {
    auto [start, end] = std::pair<uintptr_t, uintptr_t>(*range);
    while (++range != ranges.end() && range->first < end) end = std::max(end, range->second);
    registered.push_back(cuda::register_mapping(reinterpret_cast<const uint8_t*>(start), end - start));
  }

  for (HostStore::Tensor& tensor : store_.tensors()) {
    if (tensor.file) continue;
    const int64_t bytes = round_up(tensor.bytes, 16);  // the GPU reads whole 16-byte chunks
    uint8_t* copy = pinned_tensors_.emplace_back(cuda::allocate_pinned(bytes, "offloaded experts")).get();
    std::memcpy(copy, tensor.data, tensor.bytes);
    tensor.data = copy;
  }
  registered_ = std::move(registered);
  exposed_ = true;
}

void Uploader::upload(int layer, int expert, uint8_t* slot, Parallel* parallel) {
  const SlotLayout& layout = store_.layout(layer);
  if (exposed_) {
    for (const Strip& strip : layout) {
      cuda::copy(slot + strip.offset, store_.strip_of(layer, strip, expert), strip.bytes, stream());
    }
  } else {
    for (int64_t begin = 0; begin < layout.bytes; begin += buffer_bytes_) {
      Buffer& buffer = buffers_[turn_++ % std::size(buffers_)];
      if (!buffer.bytes) buffer.bytes = cuda::allocate_pinned(buffer_bytes_, "staging experts");
      const int64_t end = std::min(layout.bytes, begin + buffer_bytes_);
      buffer.sent.wait();
      store_.read(layer, expert, begin, end, buffer.bytes.get(), parallel);
      cuda::copy(slot + begin, buffer.bytes.get(), end - begin, stream());
      buffer.sent.record(stream());
    }
  }
  uploaded_bytes_ += store_.layer(layer).expert_bytes();
}

}  // namespace spillway::offload
