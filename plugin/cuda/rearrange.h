// Copies that move elements without looking at them.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime.h"
#include "cuda/walk.h"

namespace spillway::cuda {

// Operand `a` of the walk is the source and `b` the destination.
void copy_strided(void* to, const void* from, int element_bytes, const Walk& walk, Stream stream);

struct Gather {
  const void* data;     // [outer, entries, entry_bytes]
  const void* indices;  // [count]; a negative one counts from the end, and one out of range is a fault
  DType index_type;
  void* output;  // [outer, count, entry_bytes]
  int64_t outer, entries, entry_bytes, count;
  Fault* fault;
};

void gather(const Gather& problem, Stream stream);

}  // namespace spillway::cuda
