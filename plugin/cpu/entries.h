// Makes the entries of a sparse attention and selects among them, on the CPU device.
#pragma once

#include "base/parallel.h"
#include "problems/entries.h"

namespace spillway::cpu {

// Both throw, before writing anything, if a length, a page or a slot does not fit.
void run(const Compress& problem, Parallel& parallel);
void run(const SelectEntries& problem, Parallel& parallel);

}  // namespace spillway::cpu
