// What the GPU and the host tell each other about expert layers, through pinned memory.
#pragma once

#include "cuda/product/task.h"

namespace spillway::cuda {

inline constexpr int kMaxRoutes = kFewRows * kMaxTopK;

// One execution of one layer. It feeds the statistics and the cache policy, and is the request for its
// misses.
struct Record {
  uint64_t sequence;  // counts from 1
  int layer, routes, distinct;
  int misses;                // distinct experts that were not resident
  int cpu_inner, cpu_outer;  // of each missed expert, as in Task
  float pcie_seconds, cpu_seconds;
  // For a decode step alone: each route's expert, and which of the misses that is, or -1.
  bool decode;
  int16_t expert[kMaxRoutes], miss[kMaxRoutes];
};

struct Journal {
  static constexpr int kRecords =
      1024;  // a run that executes more layers loses the oldest from its statistics

  // The doorbell. The GPU stores a record's sequence in `rung` once the input is in the mailbox, and the host
  // stores it in `answered` once the results are.
  alignas(128) uint64_t rung;
  alignas(128) uint64_t answered;
  alignas(128) Record records[kRecords];

  SPILLWAY_SHARED Record& at(uint64_t sequence) { return records[sequence % kRecords]; }
};

struct Mailbox {
  float* input;  // [rows, width]
  float* inner;  // [routes, inner]
  float* outer;  // [routes, width]
  // Where the host copies each missed expert's slot for the GPU to fetch; null unless that is how misses
  // travel.
  uint8_t* slots;
};

// The part that stays in device memory. It starts as zeros.
struct DeviceJournal {
  Record current;
  int16_t missed_expert[kMaxRoutes];
  float cpu_share;   // of a missed expert's bytes
  int gave_up;       // a wait passed its deadline, so later ones of this run do not wait
  unsigned fetched;  // blocks that have finished copying
};

}  // namespace spillway::cuda
