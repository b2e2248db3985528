// The one attention behind every attention operator, in float16 or bfloat16.
#pragma once

#include "cuda/runtime/runtime.h"
#include "problems/attention.h"

namespace spillway::cuda {

// At most a tile of output for each resident block; for a sliding cache, a copy with room for the step; and
// latent queries' rotated columns.
int64_t workspace_bytes(const Attention& problem);
void attend(const Attention& problem, void* workspace, Stream stream);

// Writes the queries, normalized and rotated, to `memory` of the output's size.
Heads prepare_queries(Attention problem, void* memory, Stream stream);

}  // namespace spillway::cuda
