// Counters of one session's expert traffic. They never change results.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

namespace spillway {

struct Statistics {
  // Routes of decode steps whose expert was, or was not, in the memory of the device that ran the layer.
  std::atomic<uint64_t> hits, misses;
  std::atomic<uint64_t> promotions;  // experts that entered the cache after the first fill

  std::atomic<uint64_t> uploaded_bytes;  // expert weights that crossed to the GPU, the first fill included
  std::atomic<uint64_t> routed_bytes;    // one expert's size for every route
  std::atomic<uint64_t> distinct_bytes;  // one expert's size for every distinct expert of a layer's execution

  std::atomic<uint64_t> expert_bytes;    // the size of all experts
  std::atomic<uint64_t> resident_bytes;  // how much of that the device can hold

  // Of experts that were read from their file while a decode step waited.
  std::atomic<uint64_t> read_bytes, read_microseconds;
};

// Live sessions with one id add to the same counters. An empty id gives counters that nobody can find.
std::shared_ptr<Statistics> open_statistics(const std::string& session_id);

// Null unless a live session has this id.
std::shared_ptr<const Statistics> find_statistics(const std::string& session_id);

}  // namespace spillway
