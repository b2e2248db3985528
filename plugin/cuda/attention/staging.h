// Copies that bring an operator's tensors into the form that `attend` takes, and back.
#pragma once

#include <span>

#include "cuda/attention/attention.h"

namespace spillway::cuda {

// Copies `tokens` tokens of each head, plus a bias, and then writes `cleared` more of zeros.
struct HeadCopy {
  const void* from;
  void* to;
  Strides from_strides, to_strides;
  const void* bias;  // [heads, head_size], or null
  int heads, tokens, cleared;
};

// Up to five copies in one launch. Elements have `bits` bits, and heads are aligned to 16 bytes.
void copy_heads(std::span<const HeadCopy> copies, DType type, int bits, int batch, int head_size,
                Stream stream);

// Says which keys count.
struct KeyMask {
  enum class Kind {
    flags,   // int32, not 0 for those that do
    bools,   // likewise
    ends,    // int32 [batch]: those before
    ranges,  // int32 [2, batch]: those before the first row's entry, from the second's on
  };

  Kind kind;
  const void* data;
  Strides strides;  // of flags and bools
  float fill;       // the bias of the others
};

// Writes `bias` plus the mask's, as [batch, heads, tokens, width].
void add_mask(const KeyMask& mask, const Bias& bias, DType type, int batch, int heads, int tokens, int width,
              void* output, Stream stream);

// Row i of `input` goes to row offsets[i] of `output`, whose other rows become zero.
void scatter_rows(const void* input, const int32_t* offsets, int rows, void* output, int output_rows,
                  int64_t row_bytes, Fault* fault, Stream stream);

// For beam search. Copies the first `count` keys or values of each entry to `to`, [batch, heads, count,
// size]. The first `past` of them come from the beams that `origins`, [batch, capacity], names.
struct BeamGather {
  const void* from;  // [batch, heads, capacity, size]
  void* to;
  const int32_t* origins;
  int batch, beams, heads, capacity, past, count, head_bytes;
  Fault* fault;
};

void gather_beams(const BeamGather& problem, Stream stream);

// Fills a sliding cache from `problem.present`, which has had room for the step.
void slide_cache(const Attention& problem, const Cache& cache, Stream stream);

}  // namespace spillway::cuda
