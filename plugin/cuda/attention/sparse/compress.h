// Makes the entries of a sparse attention, for a ragged batch.
#pragma once

#include "cuda/runtime/runtime.h"
#include "problems/entries.h"

namespace spillway::cuda {

void run(const Compress& problem, Stream stream);

}  // namespace spillway::cuda
