// Grouped-query attention on the CPU device.
#pragma once

#include "base/parallel.h"
#include "problems/entries.h"

namespace spillway::cpu {

inline constexpr int kHeadSizeStep = 16;

// The problem is described as for the GPU, but is float32 in host memory, with a plain cache and with no
// explicit positions or bias. Its lengths are `last`; or `starts` and `pasts`, with mapped pages.
// Only latent values have a size of their own, and latent queries rotate to their end.
// Throws, before writing anything, if a length or a selected place does not fit.
void attend(const Attention& problem, Parallel& parallel, const Selection& selection = {});

// An entry of the batch. Its new tokens take the places [past, total) of the cache; any others are padding.
struct BatchEntry {
  int index, first_token, tokens, past, total;
};

// Checks its lengths, and the pages that it sees through `window`.
BatchEntry read_paged_entry(const int32_t* starts, const int32_t* pasts, int tokens, const Pages& pages,
                            int window, int index);

}  // namespace spillway::cpu
