// The choice among sorted boxes.
#pragma once

#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

// Keeps, best first, each box that overlaps none of those kept before it too much.
struct Suppression {
  const float* boxes;   // [batch, count, 4]
  const float* scores;  // [batch, classes, count], descending
  int64_t* order;       // likewise: the box of each score. Those that are kept move to the front
  int64_t* kept;        // [batch, classes]: how many
  int batch, classes, count, most;
  float overlap;  // the largest intersection over union that is tolerated
  bool has_floor;
  float floor;    // a score must be above it
  bool centered;  // a box is its centre and size, and not two corners
};

void suppress(const Suppression& problem, Stream stream);

// Writes batch, class and box of each one kept. `ends` are the running sums of `kept`.
void list_kept(const Suppression& problem, const int64_t* ends, int64_t* triples, Stream stream);

}  // namespace spillway::cuda
