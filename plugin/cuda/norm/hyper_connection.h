// Hyper-connections: several residual streams, mixed into a block's input and fed from its output.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

struct Streams {
  const void* data;  // [rows, branches, width]
  DType type;        // also of every tensor that has no type of its own
  int rows, branches, width;
};

struct StreamGates {
  const void* data;  // [rows, branches], or [rows, branches, width] if `by_feature`
  DType type;
  bool by_feature;
};

// output[h] = scale * sum over c of streams[c, h] * gates[c, h]
struct PreMix {
  Streams streams;
  StreamGates gates;
  void* output;  // [rows, width]
  float scale;
  bool sigmoid;  // is applied to the gates, and rounded
};

void pre_mix(const PreMix& problem, Stream stream);

// output[k, h] = sum over c of mixing[c, k] * streams[c, h], plus gates[k, h] * block[h]
struct PostMix {
  Streams streams;
  StreamGates gates;
  const void* mixing;  // [rows, branches, branches] of the gates' type; null for the identity
  const void* block;   // [rows, width]
  void* output;        // like the streams
};

void post_mix(const PostMix& problem, Stream stream);

// The previous block's post-mix, a norm of each branch, the gates' network and the pre-mix.
// Each step is rounded to the streams' type, as separate operators would.
struct LowRankMix {
  Streams streams;
  const void* scale;           // [branches x width]
  const void* down;            // [branches x width, rank]
  const void* up;              // [rank, branches x width]
  const void* inject;          // [branches x width, branches]
  const void* previous_block;  // [rows, width] or null
  const void* previous_gates;  // [rows, branches], with it
  void* output;                // [rows, width]
  void* next_gates;            // [rows, branches]
  void* new_streams;           // like the streams, or null
  int rank;
  float epsilon, silu_alpha, gate_divisor, gate_factor, reduction_scale;
};

// `scratch` gives memory for this call, aligned to 256 bytes.
void low_rank_mix(const LowRankMix& problem, const std::function<void*(int64_t)>& scratch, Stream stream);

}  // namespace spillway::cuda
