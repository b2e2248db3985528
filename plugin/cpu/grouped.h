// Writes and reads the rows of a grouped cache, which problems/attention.h describes.
#pragma once

#include "problems/attention.h"

namespace spillway::cpu {

void store_grouped(problems::GroupedRows rows, const float* values, int size, void* row);
void load_grouped(problems::GroupedRows rows, const void* row, int size, float* values);

}  // namespace spillway::cpu
