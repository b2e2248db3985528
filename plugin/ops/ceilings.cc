#include "ops/ceilings.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>
#include <vector>

#include "base/arena.h"
#include "base/common.h"
#include "base/error.h"
#include "base/os.h"
#include "cuda/runtime/card.h"
#include "cuda/runtime/runtime.h"

namespace spillway::ops {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kDuration(200);
constexpr int64_t kPiece = 256 << 10;
constexpr int64_t kMostBytes = int64_t{1} << 30;  // well beyond any cache

int64_t buffer_bytes(int64_t available) {
  return std::clamp(available / 4, 2 * kPiece, kMostBytes) / (2 * kPiece) * (2 * kPiece);
}

// Repeats `move`, which returns how many bytes it moved, for kDuration from `start`.
template <class Move>
double rate_of(Move move, Clock::time_point start = Clock::now()) {
  double bytes = 0;
  do bytes += double(move());
  while (Clock::now() - start < kDuration);
  return bytes / std::chrono::duration<double>(Clock::now() - start).count();
}

// A word of each cache line is enough to bring all of it from memory.
int64_t read_piece(const uint8_t* piece) {
  constexpr int kLine = 64, kAhead = 2048;
  for (int64_t at = 0; at < kPiece; at += kLine) {
    __builtin_prefetch(piece + std::min(at + kAhead, kPiece - 1), 0, 2);
    (void)*reinterpret_cast<const volatile uint64_t*>(piece + at);
  }
  return kPiece;
}

// The rate of `threads` readers, plus the one that `beside` measures meanwhile.
template <class Beside>
double read_host(const uint8_t* data, int64_t bytes, int threads, Beside beside) {
  std::atomic<int64_t> next = 0;  // shared, so that no reader finds what another just cached
  const auto read = [&] { return read_piece(data + next.fetch_add(kPiece) % bytes); };
  std::vector<std::future<double>> readers;
  const auto start = Clock::now();
  for (int i = 0; i < threads; ++i)
    readers.push_back(std::async(std::launch::async, [&] { return rate_of(read, start); }));
  double rate = beside();
  for (auto& reader : readers) rate += reader.get();
  return rate;
}

double fill_and_read(uint8_t* data, int64_t bytes) {
  std::memset(data, 1, bytes);  // untouched pages would all be one page of zeros
  return read_host(data, bytes, os::usable_cores(), [] { return 0.0; });
}

}  // namespace

Ceilings measure_ceilings(std::optional<int> gpu) {
  const int64_t host_bytes = buffer_bytes(os::available_memory());
  if (!gpu) return {.host_read = fill_and_read(allocate_host_chunk(host_bytes).get(), host_bytes)};
  if constexpr (kWithCuda) {
    const cuda::DeviceScope scope(*gpu);
    const int64_t half = std::min(host_bytes, buffer_bytes(cuda::memory_capacity().free)) / 2;
    const auto host = cuda::allocate_pinned(host_bytes, "measuring bandwidth");
    const auto device = cuda::allocate_device(2 * half, "measuring bandwidth");
    const auto stream = cuda::create_stream();
    const auto copy = [&](uint8_t* to, const uint8_t* from, int times) {
      for (int i = 0; i < times; ++i) cuda::copy(to, from, half, stream.get());
      cuda::synchronize(stream.get());
      return times * half;
    };
    const auto upload = [&] { return rate_of([&] { return copy(device.get(), host.get(), 1); }); };

    Ceilings ceilings{.host_read = fill_and_read(host.get(), host_bytes)};
    ceilings.upload = upload();
    ceilings.device_memory = 2 * rate_of([&] { return copy(device.get() + half, device.get(), 8); });
    ceilings.combined = read_host(host.get(), host_bytes, os::usable_cores() - 1, upload);
    return ceilings;
  }
  fail("this build has no GPU support");
}

}  // namespace spillway::ops
