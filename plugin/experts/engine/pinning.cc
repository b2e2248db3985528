#include "experts/engine/pinning.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace spillway::offload {
namespace {

constexpr int64_t kLaterPins = 128 << 20;  // for staging, a prompt's rows on the CPU, and the journal
constexpr int64_t kMostPieceBytes = 128 << 20, kLeastPieces = 8;

// Held while experts are pinned, so that they cannot use up the driver's allowance.
cuda::Owned<uint8_t> keep_room(int64_t pinning) {
  return pinning > kLaterPins ? cuda::allocate_pinned(kLaterPins, "later use") : nullptr;
}

}  // namespace

PinnedStore::PinnedStore(HostStore& store, const std::stop_token& stop) {
  // A page can be registered only once, so tensors that share one are registered together.
  const uintptr_t page = os::page_size();
  std::map<uintptr_t, uintptr_t> ranges;
  int64_t total = 0;
  for (const HostStore::Tensor& tensor : store.tensors()) {
    total += tensor.bytes;
    if (!tensor.file) continue;
    const auto start = reinterpret_cast<uintptr_t>(tensor.data);
    uintptr_t& end = ranges[start / page * page];
    end = std::max(end, round_up(start + tensor.bytes, page));
  }
  const auto room = keep_room(total);
  for (auto range = ranges.begin(); range != ranges.end();) {
    require(!stop.stop_requested(), "the session is closing");
    auto [start, end] = std::pair<uintptr_t, uintptr_t>(*range);
    while (++range != ranges.end() && range->first < end) end = std::max(end, range->second);
    const auto* const first = reinterpret_cast<const uint8_t*>(start);
    ranges_.try_emplace(first, first + (end - start), cuda::register_pages(first, end - start, false));
  }

  for (const HostStore::Tensor& tensor : store.tensors()) {
    if (!tensor.file)  // the GPU reads whole chunks of 16 bytes
      copies_.push_back(cuda::allocate_pinned(round_up(tensor.bytes, 16), "offloaded experts"));
  }
  // Nothing can fail any more, so the store may come to depend on the copies.
  auto copy = copies_.begin();
  for (HostStore::Tensor& tensor : store.tensors()) {
    if (!tensor.file)
      tensor.data = static_cast<uint8_t*>(std::memcpy((copy++)->get(), tensor.data, tensor.bytes));
  }
}

const uint8_t* PinnedStore::on_device(const uint8_t* on_host) const {
  const auto after = ranges_.upper_bound(on_host);
  if (after == ranges_.begin()) return on_host;
  const auto& [start, range] = *std::prev(after);
  return on_host < range.first ? range.second.on_device + (on_host - start) : on_host;
}

SlotMemory::SlotMemory(std::vector<HostCache::Pool> pools, int64_t most_pinned, bool keeps_pageable)
    : pools_(std::move(pools)) {
  int64_t total = 0;
  for (const HostCache::Pool& pool : pools_) total += std::ssize(pool.slots) * pool.slot_bytes;
  cuda::Owned<uint8_t> room;
  const auto try_to = [&](const auto& pin) {
    try {
      pin();
    } catch (const Error&) {  // the driver's limit
      most_pinned = 0;
    }
  };
  try_to([&] { room = keep_room(std::min(total, most_pinned)); });
  const int64_t piece_bytes = std::min(kMostPieceBytes, total / kLeastPieces);

  // The pool that has the smallest share of its slots goes next, so that each is pinned to the same share.
  std::vector<size_t> given(pools_.size());
  const auto share = [&](size_t i) {
    return pools_[i].slots.empty() ? 1 : double(given[i]) / pools_[i].slots.size();
  };
  while (true) {
    size_t next = 0;
    for (size_t i = 1; i < pools_.size(); ++i) next = share(i) < share(next) ? i : next;
    if (share(next) == 1) break;
    HostCache::Pool& pool = pools_[next];
    const int64_t pinnable = (most_pinned - pinned_bytes_) / pool.slot_bytes;
    if (pinnable <= 0 && !keeps_pageable) break;
    const int64_t count =
        std::min<int64_t>({std::max<int64_t>(piece_bytes / pool.slot_bytes, 1),
                           int64_t(pool.slots.size() - given[next]), pinnable > 0 ? pinnable : INT64_MAX});
    const int64_t bytes = round_up(count * pool.slot_bytes, os::page_size());
    std::shared_ptr<uint8_t> piece = os::allocate_pages(bytes);
    const uint8_t* on_device = nullptr;
    if (pinnable > 0)
      try_to([&] {
        on_device = registered_.emplace_back(cuda::register_pages(piece.get(), bytes, true)).on_device;
      });
    if (!on_device && !keeps_pageable) break;
    for (int64_t at = 0; at < count * pool.slot_bytes; at += pool.slot_bytes)
      pool.slots[given[next]++] = {piece.get() + at, on_device ? on_device + at : nullptr};
    pieces_.push_back(std::move(piece));
    bytes_ += bytes;
    pinned_bytes_ += on_device ? bytes : 0;
  }
  for (size_t i = 0; i < pools_.size(); ++i) pools_[i].slots.resize(given[i]);
}

}  // namespace spillway::offload
