#include "experts/policy/read_ahead.h"

#include <algorithm>

#include "base/error.h"

namespace spillway::offload {

bool is_cached(std::span<const HostStore::Tensor> tensors) {
  double bytes = 0, cached = 0;
  for (const HostStore::Tensor& tensor : tensors) {
    bytes += double(tensor.bytes);
    cached += double(tensor.bytes) * (tensor.file ? os::cached_fraction(tensor.data, tensor.bytes) : 1);
  }
  return cached >= 0.95 * bytes;
}

void read_ahead(std::span<const HostStore::Tensor> tensors, const std::stop_token& stop) try {
  constexpr int64_t kPiece = 4 << 20;
  std::vector<uint8_t> sink(kPiece);
  for (const HostStore::Tensor& tensor : tensors) {
    for (int64_t at = 0; at < tensor.bytes && !stop.stop_requested(); at += kPiece)
      tensor.file->read(tensor.offset + at, std::min(kPiece, tensor.bytes - at), sink.data());
  }
} catch (const Error&) {
}

}  // namespace spillway::offload
