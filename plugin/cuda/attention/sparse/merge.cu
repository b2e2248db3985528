// A block merges a row. A hash table holds where each index first occurs, and a scan packs those.
#include <algorithm>
#include <bit>

#include "cuda/attention/sparse/merge.h"
#include "cuda/attention/sparse/scan.cuh"

namespace spillway::cuda {
namespace {

// An index and then its place.
using Slot = unsigned long long;
constexpr Slot kEmpty = ~Slot{0};
constexpr int kMaxSharedBits = 13;
constexpr int64_t kMaxTableBytes = 256 << 20;  // of all blocks, unless one needs more

struct Table {
  Slot* slots;
  int bits;

  __device__ unsigned home(int index) const { return index * 0x9e3779b9u >> (32 - bits); }
  __device__ unsigned after(unsigned slot) const { return (slot + 1) & ((1u << bits) - 1); }

  __device__ void insert(int index, int place) const {
    const Slot mine = Slot(index) << 32 | place;
    for (unsigned slot = home(index);; slot = after(slot)) {
      const Slot found = atomicCAS(slots + slot, kEmpty, mine);
      if (found == kEmpty) return;
      if (found >> 32 == index) return void(atomicMin(slots + slot, mine));
    }
  }

  // The greatest unsigned number for an index that is not there.
  __device__ unsigned first_place(int index) const {
    for (unsigned slot = home(index);; slot = after(slot)) {
      const Slot found = static_cast<volatile Slot*>(slots)[slot];
      if (found == kEmpty || found >> 32 == index) return found;
    }
  }
};

// Writes the row's indices as far as they fit, and counts them.
__device__ SelectionStatus merge_row(const Merge& p, const Table& table, int row, int& count) {
  const int base_row = p.base_rows[row];
  if (base_row < 0 || base_row >= p.base.rows) return SelectionStatus::invalid;
  const int held = p.base.counts[base_row];
  const int begin = p.begins ? p.begins[row] : 0, end = p.begins ? p.ends[row] : p.added.counts[row];
  if (held < 0 || held > p.base.width || begin < 0 || end < begin || (!p.begins && end > p.added.width))
    return SelectionStatus::invalid;
  const auto index_at = [&](int place) {
    if (place < held) return p.base.indices[int64_t{base_row} * p.base.width + place];
    return p.begins ? begin + (place - held) : p.added.indices[int64_t{row} * p.added.width + place - held];
  };

  // A range has no repeats, so it needs no slots.
  for (int slot = threadIdx.x; slot < 1 << table.bits; slot += kScanThreads) table.slots[slot] = kEmpty;
  __syncthreads();
  bool negative = false;
  for (int place = threadIdx.x; place < held + (p.begins ? 0 : end); place += kScanThreads) {
    const int index = index_at(place);
    if (index >= 0) table.insert(index, place);
    negative |= index < 0;
  }
  if (__syncthreads_or(negative)) return SelectionStatus::invalid;
  if (p.begins && end - begin > p.width) return SelectionStatus::overflow;

  const int places = held + (end - begin);
  for (int done = 0; done < places; done += kScanThreads) {
    const int place = done + threadIdx.x, index = place < places ? index_at(place) : -1;
    const bool first = index >= 0 && table.first_place(index) >= unsigned(place);
    const Scan scan = scan_block(first);
    if (first && count + scan.before < p.width)
      p.indices[int64_t{row} * p.width + count + scan.before] = index;
    count += scan.total;
  }
  return count > p.width ? SelectionStatus::overflow : SelectionStatus::ok;
}

__global__ void __launch_bounds__(kScanThreads)
    merge_selections_kernel(const Merge p, Slot* tables, int bits) {
  extern __shared__ Slot shared_slots[];
  const Table table{bits <= kMaxSharedBits ? shared_slots : tables + (int64_t{blockIdx.x} << bits), bits};
  await_previous();
  for (int row = blockIdx.x; row < p.added.rows; row += gridDim.x) {
    int count = 0;
    const SelectionStatus status = merge_row(p, table, row, count);
    if (status != SelectionStatus::ok) count = 0;
    __syncthreads();
    for (int i = count + threadIdx.x; i < p.width; i += kScanThreads)
      p.indices[int64_t{row} * p.width + i] = -1;
    if (threadIdx.x == 0) p.counts[row] = count, p.status[row] = int32_t(status);
  }
}

// A table is at most two thirds full.
int table_bits(const Merge& p) { return std::bit_width((p.base.width + p.added.width) * 3u / 2 + 1); }
int64_t table_bytes(const Merge& p) { return sizeof(Slot) << table_bits(p); }

int count_blocks(const Merge& p) {
  const int64_t fitting = std::max<int64_t>(kMaxTableBytes / table_bytes(p), 1);
  return std::min<int64_t>({p.added.rows, 2 * properties().multiprocessors, fitting});
}

}  // namespace

int64_t workspace_bytes(const Merge& p) {
  return table_bits(p) <= kMaxSharedBits ? 0 : count_blocks(p) * table_bytes(p);
}

void merge(const Merge& p, void* workspace, Stream stream) {
  const int bits = table_bits(p), shared_bytes = bits <= kMaxSharedBits ? table_bytes(p) : 0;
  launch(merge_selections_kernel, {dim3(count_blocks(p)), kScanThreads, shared_bytes}, stream, p,
         static_cast<Slot*>(workspace), bits);
}

}  // namespace spillway::cuda
