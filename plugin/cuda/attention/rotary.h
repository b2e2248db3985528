// Rotary position embeddings of heads, optionally after an RMS norm.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

// Each row is one head of one token. Its first 2 x `pairs` columns are rotated, and the rest copied.
struct Rotation {
  const void* input;  // [rows, width], the rows `pitch` apart
  void* output;       // [rows, width]
  DType type;
  int rows, width, pitch;
  int heads, sequence;
  bool heads_first;  // rows run [batch, heads, sequence], not [batch, sequence, heads]

  const void* cosines;  // [table_rows, pairs]
  const void* sines;
  int64_t table_rows;
  int pairs;
  bool interleaved;  // a pair is two neighbours, not one column from each half
  float scale = 1;   // of both tables

  const int64_t* positions;  // [batch, sequence]; null where the tables have a row for each token
  bool counted;              // there is one position, that of each sequence's first token
  Fault* fault;

  // With a `stride`, positions are [3, batch, sequence], and each pair follows one of the three.
  struct Sections {
    int64_t stride;
    int second, third;  // how many pairs follow them
    bool alternate;     // the three take turns, instead of a run each
  } sections;
};

void rotate(const Rotation& problem, Stream stream);

struct HeadNorm {
  const float* scale;  // [width]
  float* normalized;   // [rows, width], before the rotation; or null
  float epsilon;
  DType table_type;    // bfloat16 or float32
  DType output_type;   // float16 or bfloat16
  bool round_norm;     // to bfloat16, before the rotation
  bool round_product;  // the one with the sine, to bfloat16
};

void normalize_and_rotate(const Rotation& problem, const HeadNorm& norm, Stream stream);

}  // namespace spillway::cuda
