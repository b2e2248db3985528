#include "cuda/runtime/sparse_memory.h"

#include <algorithm>
#include <utility>

#include "base/common.h"
#include "base/error.h"
#include "cuda/runtime/card.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/memory.h"

namespace spillway::cuda {
namespace {

// Each piece costs three calls of the driver.
constexpr int64_t kUsualPieces = 256, kLeastPieceBytes = 8 << 20;

void check_driver(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* cause = "an unknown error";
  driver().error_text(status, &cause);
  fail(what, " failed: ", cause);
}

CUmemAllocationProp device_pages() {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, current_device()}};
}

Owned<uint8_t> map_new_pages(uint8_t* start, int64_t bytes, const char* purpose) {
  require_within_card(bytes, purpose);
  const CUmemAllocationProp kind = device_pages();
  CUmemGenericAllocationHandle pages;
  CUresult status = driver().create_pages(&pages, bytes, &kind, 0);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) out_of_memory(bytes, purpose);
  check_driver(status, "cuMemCreate");
  status = driver().map(CUdeviceptr(start), bytes, 0, pages, 0);
  driver().release_pages(pages);  // the mapping keeps them
  check_driver(status, "cuMemMap");

  Owned<uint8_t> mapped = own(start, [bytes](uint8_t* data) { driver().unmap(CUdeviceptr(data), bytes); });
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  status = driver().set_access(CUdeviceptr(start), bytes, &access, 1);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) out_of_memory(bytes, purpose);  // for the page tables
  check_driver(status, "cuMemSetAccess");
  return mapped;
}

}  // namespace

SparseMemory::SparseMemory(std::shared_ptr<Budget> budget, int64_t bytes, std::string purpose, bool elastic)
    : budget_(std::move(budget)), purpose_(std::move(purpose)) {
  if (!elastic || bytes == 0 || !card().maps_pages) {
    addresses_ = allocate_within(budget_, bytes, purpose_.c_str());
    return;
  }
  const CUmemAllocationProp kind = device_pages();
  size_t page;
  check_driver(driver().page_size(&page, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM), "asking the page size");
  page_bytes_ = static_cast<int64_t>(page);
  piece_bytes_ = round_up(std::max(bytes / kUsualPieces, kLeastPieceBytes), page_bytes_);
  const int64_t reserved = round_up(bytes, page_bytes_);
  CUdeviceptr start;
  check_driver(driver().reserve_addresses(&start, reserved, 0, 0, 0), "cuMemAddressReserve");
  addresses_ = own(reinterpret_cast<uint8_t*>(start),
                   [reserved](uint8_t* data) { driver().free_addresses(CUdeviceptr(data), reserved); });
}

// The whole pages that the ranges touch and no piece has, cut to the size of pieces.
std::vector<SparseMemory::Range> SparseMemory::gaps_in(std::span<const Range> ranges) const {
  std::vector<Range> gaps;
  int64_t at = 0;
  for (const auto [begin, end] : ranges) {
    if (begin == end) continue;
    for (at = std::max(at, begin / page_bytes_ * page_bytes_); at < end;) {
      const auto next = pieces_.upper_bound(at);
      if (next != pieces_.begin() && std::prev(next)->second.end > at) {
        at = std::prev(next)->second.end;
        continue;
      }
      const int64_t stop = std::min(
          {round_up(end, page_bytes_), at + piece_bytes_, next == pieces_.end() ? INT64_MAX : next->first});
      gaps.push_back({std::exchange(at, stop), stop});
    }
  }
  return gaps;
}

void SparseMemory::hold(std::span<const Range> ranges) {
  if (page_bytes_ == 0) return;
  std::erase_if(pieces_, [&](const auto& piece) {
    const auto range = std::ranges::upper_bound(ranges, piece.first, {}, &Range::end);
    return range == ranges.end() || range->begin >= piece.second.end;
  });
  const std::vector<Range> gaps = gaps_in(ranges);
  int64_t missing = 0;
  for (const Range& gap : gaps) missing += gap.end - gap.begin;
  if (missing > 0) budget_->make_room(missing);

  std::map<int64_t, Piece> added;  // all or none
  for (const Range& gap : gaps) {
    const int64_t bytes = gap.end - gap.begin;
    const auto map = [&] { return map_new_pages(data() + gap.begin, bytes, purpose_.c_str()); };
    added.emplace(gap.begin, Piece{gap.end, charged(budget_, bytes, purpose_.c_str(), map)});
  }
  pieces_.merge(added);
}

}  // namespace spillway::cuda
