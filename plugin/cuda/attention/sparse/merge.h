// The union of two selections, in the order of first occurrence.
#pragma once

#include "cuda/attention/sparse/indexer.h"

namespace spillway::cuda {

inline constexpr int kMaxMergeWidth = 1 << 24;  // of each of the two

struct Selections {
  const int32_t *indices, *counts;  // [rows, width], [rows]
  int rows, width;
};

// Each of the `added.rows` results starts from a row of `base`.
struct Merge {
  Selections base, added;
  const int32_t* base_rows;
  const int32_t *begins, *ends;  // ranges that stand for `added`, or null
  int32_t *indices, *counts, *status;
  int width;
};

int64_t workspace_bytes(const Merge& problem);
void merge(const Merge& problem, void* workspace, Stream stream);

}  // namespace spillway::cuda
