// The GPU's side of a decode step's misses. The hits are computed meanwhile, by the next kernel.
#include <algorithm>

#include "cuda/experts/stages.h"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

constexpr int kMostFetchBlocks = 32, kThreads = 256, kLoadsInFlight = 4;

// Enough bytes in flight to fill the link, and few enough that the doorbell does not queue long behind them.
// The time exceeds a load's latency, so a rate that too few blocks have held back rises.
__device__ int fetch_blocks(const Controls& controls) {
  constexpr float kSecondsInFlight = 7e-6f, kBlockBytes = kThreads * kLoadsInFlight * 16;
  return max(4, min(__float2int_rn(controls.link_rate * kSecondsInFlight / kBlockBytes), kMostFetchBlocks));
}

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The whole block waits for the host's answer to the current record, or for the deadline. While the host's
// process is stopped, as by Ctrl-Z or a debugger, the deadline keeps starting anew.
__device__ void await_answer(const PlacedLayer& placed, const MissPath& path, uint64_t start) {
  constexpr uint64_t kMillisecond = 1'000'000;
  if (threadIdx.x == 0) {
    const volatile Doorbell& doorbell = *path.doorbell;
    volatile int& gave_up = placed.device_journal->gave_up;
    const uint64_t sequence = placed.device_journal->current.sequence;
    uint64_t last_beat = start;
    uint32_t last_pulse = 0;
    while (!gave_up && doorbell.answered != sequence) {
      const uint64_t now = nanoseconds();
      if (now - start < kMillisecond) continue;  // most answers come sooner, and need no second read
      if (const uint32_t pulse = doorbell.pulse; pulse != last_pulse) last_pulse = pulse, last_beat = now;
      if (path.outlasts_stops && now - last_beat > Doorbell::kSilenceMilliseconds * kMillisecond) start = now;
      if (now - start > path.deadline_ms * kMillisecond && doorbell.answered != sequence) {
        report(path.fault, Fault::doorbell_deadline, path.deadline_ms);
        gave_up = 1;
      }
    }
    __threadfence_system();
  }
  __syncthreads();
}

// Copies the leading `count` columns from the mailbox, for the missed routes that are `unreachable` or are
// not. Each load crosses the link, so a thread has several in flight.
template <class Store>
__device__ void collect(const Record& record, bool unreachable, const float* from, int columns, int count,
                        Store store) {
  constexpr int kBatch = 8, kStride = kThreads * 4;
  const int total = record.routes * count;
#pragma unroll 1
  for (int first = threadIdx.x * 4; first < total; first += kBatch * kStride) {
    int places[kBatch];
    float4 values[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int i = first + j * kStride, route = i / count;
      const bool wanted = i < total && record.miss[route] >= 0 && record.is_unreachable[route] == unreachable;
      places[j] = wanted ? route * columns + i % count : -1;
      if (places[j] >= 0) values[j] = __ldcv(reinterpret_cast<const float4*>(from + places[j]));
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int at = places[j];
      const float4 four = values[j];
      if (at >= 0) store(at, four.x), store(at + 1, four.y), store(at + 2, four.z), store(at + 3, four.w);
    }
  }
}

__device__ void ask_host(const PlacedLayer& placed, const MissPath& path, const ExpertCall& call,
                         const Workspace& workspace, uint64_t start) {
  const Record& record = placed.device_journal->current;
  const ExpertLayer& layer = placed.layer;
  for (int i = threadIdx.x * 4; !record.via_mailbox && i < call.rows * layer.width(); i += kThreads * 4) {
    const auto x = [&](int j) { return load_float(call.input, call.type, i + j); };
    *reinterpret_cast<float4*>(path.mailbox.input + i) = {x(0), x(1), x(2), x(3)};
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    path.doorbell->request = placed.record;
    __threadfence_system();
    *static_cast<volatile uint64_t*>(&path.doorbell->rung) = record.sequence;
  }
  await_answer(placed, path, start);
  if (record.cpu_outer < layer.width()) {
    collect(record, false, path.mailbox.inner, layer.inner(), record.cpu_inner,
            [&](int at, float value) { store_float(workspace.inner, call.type, at, value); });
  }
  const auto store_outer = [&](int at, float value) { static_cast<float*>(workspace.outer)[at] = value; };
  collect(record, false, path.mailbox.outer, layer.width(), record.cpu_outer, store_outer);
  if (record.unreachable > 0 && !record.via_mailbox)
    collect(record, true, path.mailbox.outer, layer.width(), layer.width(), store_outer);
  if (threadIdx.x > 0) return;
  constexpr float kWakingSeconds = 3e-4f;
  const float seconds = placed.record->cpu_seconds = (nanoseconds() - start) * 1e-9f;
  Controls& controls = placed.device_journal->controls;
  const float allowed = kWakingSeconds + controls.patience * record.misses * placed.layout.bytes;
  if (seconds > allowed && record.unreachable == 0) controls.cpu_share = 0;
}

// All fetching blocks copy [begin, end) of a strip. `to` is aligned; `from` may be at any byte.
__device__ void copy_range(uint8_t* to, const uint8_t* from, int64_t begin, int64_t end, int blocks) {
  const int thread = (blockIdx.x - 1) * kThreads + threadIdx.x;
  const int stride = blocks * kThreads * 16;
  // Reads start on a whole line of host memory, as part lines waste the link.
  const int skew = reinterpret_cast<uintptr_t>(from) % 16;
  const int64_t start = begin - static_cast<int64_t>(reinterpret_cast<uintptr_t>(from + begin) % 128);
  for (int64_t base = start + thread * 16; base < end; base += kLoadsInFlight * stride) {
    uint4 chunks[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t at = base + i * stride;
      if (at + 16 > begin && at < end) chunks[i] = *reinterpret_cast<const uint4*>(from + at);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t at = base + i * stride;
      if (at + 16 <= begin || at >= end) continue;
      if (skew == 0) {
        *reinterpret_cast<uint4*>(to + at) = chunks[i];
        continue;
      }
      const uint32_t words[4] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        if (at + j >= begin && at + j < end) to[at + j] = words[j / 4] >> (j % 4 * 8);
      }
    }
  }
}

__device__ void fetch(const PlacedLayer& placed, const MissPath& path, uint64_t start) {
  DeviceJournal& journal = *placed.device_journal;
  const Record& record = journal.current;
  const SlotLayout& layout = placed.layout;
  const int blocks = fetch_blocks(journal.controls);
  if (blockIdx.x > blocks) return;
  for (int miss = threadIdx.x; miss < record.misses; miss += kThreads)
    prefetch(path.on_host + journal.missed_expert[miss]);
  if (record.via_mailbox && record.unreachable > 0) await_answer(placed, path, start);
  for (int miss = 0; miss < record.misses; ++miss) {
    const int expert = journal.missed_expert[miss];
    const bool unreachable = record.unreachable > 0 && placed.slot_of_expert[expert] == kUnreachable;
    if (unreachable && !record.via_mailbox) continue;
    for (int i = 0; i < layout.strip_count; ++i) {
      const Strip& strip = layout.strips[i];
      const Bank& bank = placed.layer.banks[strip.projection];
      const int64_t spared =
          strip.spared(strip.projection == kDown ? record.cpu_outer : record.cpu_inner, bank.rows);
      if (spared == strip.bytes) continue;
      const int64_t place = miss * layout.bytes + strip.offset;
      const uint8_t* from = unreachable ? path.mailbox.slots + place : path.on_host[expert].strips[i];
      copy_range(path.staging + place, from, spared, strip.bytes, blocks);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0 && atomicInc(&journal.fetched, blocks - 1) == blocks - 1)
    placed.record->pcie_seconds = (nanoseconds() - start) * 1e-9f;
}

// Block 0 talks to the host and the others copy.
__global__ void __launch_bounds__(kThreads)
    misses_kernel(const __grid_constant__ PlacedLayer placed, const __grid_constant__ MissPath path,
                  const __grid_constant__ ExpertCall call, const __grid_constant__ Workspace workspace) {
  await_previous();
  const Record& record = placed.device_journal->current;
  if (record.misses == 0) return;
  const uint64_t start = nanoseconds();
  if (blockIdx.x > 0) {
    fetch(placed, path, start);
  } else if (record.cpu_inner > 0 || record.unreachable > 0) {
    ask_host(placed, path, call, workspace, start);
  }
}

struct Changes {
  static constexpr int kMost = 48;  // that fit a kernel's 4 KB of parameters
  Residence list[kMost];
};

__global__ void prepare_kernel(ResidencyTable table, const __grid_constant__ Changes changes, int count,
                               DeviceJournal* journal, Controls controls) {
  await_previous();
  if (threadIdx.x < count) {
    const Residence& change = changes.list[threadIdx.x];
    table.slots[change.entry] = change.slot;
    table.on_host[change.entry] = change.on_host;
  }
  if (threadIdx.x == 0) journal->controls = controls, journal->gave_up = 0;
}

}  // namespace

void serve_misses(const PlacedLayer& placed, const MissPath& path, const ExpertCall& call,
                  const Workspace& workspace, Stream stream) {
  launch(misses_kernel, {dim3(1 + kMostFetchBlocks), dim3(kThreads)}, stream, placed, path, call, workspace);
}

void prepare_run(ResidencyTable table, std::span<const Residence> changes, DeviceJournal* journal,
                 Controls controls, Stream stream) {
  do {
    Changes batch{};
    const int count = std::min<size_t>(changes.size(), Changes::kMost);
    std::copy_n(changes.begin(), count, batch.list);
    launch(prepare_kernel, {dim3(1), dim3(Changes::kMost)}, stream, table, batch, count, journal, controls);
    changes = changes.subspan(count);
  } while (!changes.empty());
}

}  // namespace spillway::cuda
