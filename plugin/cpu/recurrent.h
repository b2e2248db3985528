// Recurrent layers on a ragged batch, in float32. These throw, before writing anything, if the batch is bad.
#pragma once

#include "base/parallel.h"
#include "problems/recurrent.h"

namespace spillway::cpu {

inline constexpr int kLargestDeltaHead = 256;

void run(const SlotConv& problem, Parallel& parallel);
void run(const SlotDeltaNet& problem, Parallel& parallel);

}  // namespace spillway::cpu
