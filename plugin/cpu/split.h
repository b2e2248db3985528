// How loops are divided among threads.
#pragma once

#include <algorithm>

#include "base/common.h"
#include "base/parallel.h"

namespace spillway::cpu {

// Calls `body(part, parts)` for each part of a loop whose `work` is counted in values read. Threads get
// equally many parts, and several each so that a slow one can be relieved. Small loops stay on the caller.
template <class Body>
void split(Parallel& parallel, int64_t work, const Body& body) {
  constexpr int64_t kPartsPerThread = 4;
  const int threads = parallel.threads();
  int64_t parts = std::min(work / parallel.least_work(), threads * kPartsPerThread);
  if (parts > threads) parts -= parts % threads;
  if (parts <= 1 || threads == 1) return body(0, 1);
  parallel.for_each(parts, [&](int64_t part) { body(part, parts); });
}

// Calls `body(row)` for each of `rows` rows that take `work` each.
template <class Body>
void for_each_row(Parallel& parallel, int64_t rows, int64_t work, const Body& body) {
  split(parallel, rows * work, [&](int64_t part, int64_t parts) {
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) body(row);
  });
}

}  // namespace spillway::cpu
