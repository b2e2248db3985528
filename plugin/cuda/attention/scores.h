// The scores of an attention as a tensor of their own, which the attention itself never forms.
#pragma once

#include "cuda/attention/attention.h"

namespace spillway::cuda {

// In the order of ONNX's qk_matmul_output_mode.
enum class ScoreStage { scaled, capped, masked, weights };

struct ScoreOutput {
  ScoreStage stage;
  bool hides_with_zero;  // at the stage `masked`, a key that is not seen gets 0, or else the lowest number
  bool bias_is_mask;     // a key whose bias is -inf counts as not seen
  void* data;            // [batch, heads, tokens, width] of the problem's type
  int width;
};

// For a padded batch whose keys are all in `present`, and whose queries need no rotation or norm.
void write_scores(const Attention& problem, const ScoreOutput& output, const Scratch& scratch, Stream stream);

}  // namespace spillway::cuda
