// What the GPU and the host tell each other about expert layers, through pinned memory.
#pragma once

#include <algorithm>

#include "cuda/product/task.h"
#include "formats/slot.h"

namespace spillway::cuda {

// A step is an execution that needs no decision of the host, and so can be in a CUDA graph.
inline constexpr int kStepRows = 64, kMaxRoutes = 1024;

inline int most_step_rows(const ExpertLayer& layer) {
  return std::min(kStepRows, kMaxRoutes / layer.routing.top_k);
}

// One execution of one layer. It feeds the statistics and the cache policy, and is the request for its
// misses.
struct Record {
  uint64_t sequence;  // counts from 1
  int layer, routes, distinct;
  int misses;                // distinct experts that were not resident
  int unreachable;           // those of them that the GPU cannot read, which the CPU computes whole
  int cpu_inner, cpu_outer;  // of each other missed expert, as in Task
  float pcie_seconds, cpu_seconds;
  bool via_mailbox;  // as in Controls
  // For a decode step alone: the expert that the router gave each route, and which of the misses serves it.
  static constexpr int kHit = -1, kDropped = -2;
  bool decode;
  int16_t expert[kMaxRoutes], miss[kMaxRoutes];
  bool is_unreachable[kMaxRoutes];  // set only for a route that missed
};

// The GPU stores a record's sequence in `rung` once the input is in the mailbox, and the host stores it in
// `answered` once the results are.
struct Doorbell {
  alignas(128) uint64_t rung;
  const Record* request;  // stored before `rung`
  alignas(128) uint64_t answered;
  alignas(128) uint32_t pulse;  // the host counts up here for as long as its process is not stopped

  static constexpr int kPulseMilliseconds = 100;
  static constexpr int kSilenceMilliseconds = 5 * kPulseMilliseconds;  // no deadline runs after this
};

struct Mailbox {
  float* input;  // [rows, width]
  float* inner;  // [routes, inner]
  float* outer;  // [routes, width]
  // Where the host copies each missed expert's slot for the GPU to fetch; null if misses never travel so.
  uint8_t* slots;
};

// How this run's misses are served. A captured graph reads it anew at each replay.
struct Controls {
  float cpu_share;   // of a step's missed bytes
  float patience;    // seconds a missed byte. A slower answer leaves the CPU out of the rest of the run.
  float whole_cost;  // the CPU's, of an unreachable expert, in reachable ones
  float link_rate;   // in bytes a second
  bool via_mailbox;  // the CPU is to compute nothing, and so passes unreachable experts on
};

// In the slot table, an expert that is not resident has one of these.
inline constexpr int kReachable = -1, kUnreachable = -2;

// Where the GPU finds each strip of a reachable expert in host memory.
struct HostAddresses {
  const uint8_t* strips[SlotLayout::kMostStrips];
};

// The part that stays in device memory. It starts as zeros.
struct DeviceJournal {
  Record current;
  int16_t missed_expert[kMaxRoutes];
  Controls controls;
  int gave_up;       // a wait passed its deadline, so later ones of this run do not wait
  unsigned fetched;  // blocks that have finished copying
};

}  // namespace spillway::cuda
