// What the indexer's kernels hand to each other.
#pragma once

#include "cuda/attention/sparse/indexer.h"
#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {

// Scores come with the largest of each group of this many.
inline constexpr int kScoreGroup = 16;
// Heads whose queries make one operand of 8 columns: each is the sum of two in a half type.
inline constexpr int kQuad = 4;

// What a query sees.
struct alignas(16) View {
  int request;
  int entries;
  int tokens;  // of QSA: those of the entries and then of the incomplete one
  SelectionStatus status;
};

// Tokens are scored in rounds, to bound the workspace. The second group of arrays is for one round.
struct IndexerWork {
  View* views;
  int32_t *ranks, *places;  // with a mask: how many tokens count up to each, and where the n-th is
  int dim;                  // the head size with its padding

  int first, count;  // tokens
  uint4* queries;    // [count, quads, dim / 32, lane]
  float* weights;    // [count, quads, kQuad]
  // [count, pitch] and [count, pitch / kScoreGroup], as integers in the order of the numbers
  uint32_t *scores, *maxima;
  int pitch;
};

}  // namespace spillway::cuda
