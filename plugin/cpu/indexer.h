// The indexer of a sparse attention, in float32.
#pragma once

#include "base/parallel.h"
#include "problems/indexer.h"

namespace spillway::cpu {

// Throws, before writing anything, if the batch is bad.
void run(const PagedIndexer& problem, Parallel& parallel);

}  // namespace spillway::cpu
