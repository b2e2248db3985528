#include "ort/loader.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/os.h"

namespace spillway::ort {
namespace {

constexpr int kMostUsefulThreads = 12;
constexpr int64_t kSmallest = 64 << 10;  // the driver stages less than this as fast itself

thread_local std::weak_ptr<Loader> current;

}  // namespace

std::shared_ptr<Loader> Loader::open(int ordinal, const Options::Loader& options, Log log) {
  const auto loader = std::make_shared<Loader>(ordinal, options, std::move(log));
  current = loader;
  return loader;
}

bool Loader::upload(int ordinal, void* to, const void* from, int64_t bytes) {
  const auto loader = current.lock();
  if (!loader || loader->ordinal_ != ordinal || bytes < kSmallest) return false;
  loader->copy(static_cast<uint8_t*>(to), static_cast<const uint8_t*>(from), bytes);
  return true;
}

Loader::Loader(int ordinal, const Options::Loader& options, Log log)
    : ordinal_(ordinal),
      threads_(options.threads.value_or(std::min(os::usable_cores(), kMostUsefulThreads))),
      chunk_bytes_(std::min(options.chunk_bytes, options.pinned_bytes / (2 * threads_)) & -4096),
      log_(std::move(log)) {}

// Not before the first copy, since the runtime may read the weights itself.
void Loader::start() {
  pinned_ = cuda::allocate_pinned(2 * threads_ * chunk_bytes_, "loading weights");
  lanes_.resize(threads_);
  uint8_t* next = pinned_.get();
  for (Lane& lane : lanes_) {
    lane.stream = cuda::create_stream();
    for (Buffer& buffer : lane.buffers) buffer.data = std::exchange(next, next + chunk_bytes_);
  }
  pool_.emplace(threads_);
}

void Loader::copy(uint8_t* to, const uint8_t* from, int64_t bytes) {
  if (!pool_) start();
  // Every thread gets the same number of pieces, also of a small tensor.
  const int64_t pieces = round_up(ceil_div(bytes, chunk_bytes_), threads_);
  const int64_t piece = std::min(std::max(round_up(ceil_div(bytes, pieces), 4096), kSmallest), chunk_bytes_);
  std::atomic<int64_t> next = 0;
  pool_->wake();
  pool_->for_each_throwing(threads_, [&](int64_t index) {
    const cuda::DeviceScope scope(ordinal_);
    Lane& lane = lanes_[index];
    for (int64_t at; (at = next.fetch_add(piece)) < bytes;) {
      const int64_t size = std::min(piece, bytes - at);
      Buffer& buffer = lane.buffers[lane.turn ^= 1];
      buffer.sent.wait();
      std::memcpy(buffer.data, from + at, size);
      cuda::copy(to + at, buffer.data, size, lane.stream.get());
      buffer.sent.record(lane.stream.get());
    }
  });
  pool_->rest();
  loaded_bytes_ += bytes;
}

void Loader::finish() {
  if (!pool_) return;
  for (const Lane& lane : lanes_) cuda::synchronize(lane.stream.get());
  log_(Severity::info, concat("loaded ", loaded_bytes_, " bytes with ", threads_,
                              " threads, in chunks of at most ", chunk_bytes_));
}

}  // namespace spillway::ort
