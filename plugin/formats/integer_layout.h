// Tells raw integer experts from prepacked ones. Exporters write either, with the same shapes and no mark.
#pragma once

#include "formats/experts.h"

namespace spillway {

// A layer of raw integers with its bytes read as prepacked, unless its sizes or widths rule that out.
std::optional<ExpertLayer> as_prepacked(ExpertLayer layer);

// Whether the first of two readings of the same host bytes is the true one. Empty where they cannot tell.
//
// A quantizer sets a block's scale by its largest weight. So the further that one stands out, the larger is
// the scale and the smaller are the other codes: their logarithms correlate, at -0.6 to -0.9 in trained
// weights. A wrong reading gives each scale the codes of other blocks too, which weakens that.
std::optional<bool> fits_better(const ExpertLayer& first, const ExpertLayer& second);

}  // namespace spillway
