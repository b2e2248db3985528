// The scores of an attention as a tensor of their own, which the attention itself never forms.
#pragma once

#include "cuda/attention/attention.h"

namespace spillway::cuda {

// In the order of ONNX's qk_matmul_output_mode.
enum class ScoreStage { scaled, capped, masked, weights };

// For a padded batch whose keys are all in `present`, with no rotation or norm. `output` is
// [batch, heads, tokens, keys] of the problem's type, and `workspace` the same of float32, for `weights`
// alone.
void write_scores(const Attention& problem, ScoreStage stage, void* output, float* workspace, Stream stream);

}  // namespace spillway::cuda
