// What each instruction set provides. Nothing here allocates, throws or uses threads.
#pragma once

#include "formats/experts.h"
#include "problems/attention.h"

namespace spillway::cpu {

// Rows are walked in chunks of this many columns. The last chunk of a row may be shorter.
inline constexpr int kChunk = 256;

// The most tokens of one kernel call. Their activations stay in L2.
inline constexpr int kBlockTokens = 128;

// From this many tokens on, the vector kernels decode weights into tiles of up to kTileRows rows.
inline constexpr int kTileTokens = 4, kTileRows = 32;

// A chunk's codes, split as 16-bit lanes split the weights' bytes: code i is [i % 2][i / 2].
using SplitCodes = int16_t[2][kChunk / 2];

inline constexpr float kLargestCode = INT16_MAX;

// The same codes for Arm's products of bytes: code i is 256 * int8_t(high[i]) + low[i].
struct ByteCodes {
  uint8_t high[kChunk], low[kChunk];
  int32_t group_excess[kChunk / kGroup];     // 128 times the sum of each 32 high bytes
  int32_t half_excess[2 * kChunk / kGroup];  // of each 16
};

// Activation i is scale[i / 32] times code i. Past the end of a row everything is zero. A group that holds
// a value that is not finite has a scale of NaN.
//
// 8-bit codes would multiply up to twice as fast, but change routes: granite's perplexity moves by up to 3%.
struct alignas(64) Int16Chunk {
  SplitCodes codes;
  float scale[kChunk / kGroup];
  float group_sum[kChunk / kGroup];     // of each 32 activations, as quantized
  float half_sum[2 * kChunk / kGroup];  // of each 16
#ifdef __aarch64__
  ByteCodes bytes;
#else
  SplitCodes paired;  // in the vector kernels' paired order
#endif
};

// A group whose largest magnitude is below this is quantized to zeros, as its scale has no reciprocal.
inline constexpr float kSmallestMagnitude = 0x1p-111f;

// A band is kBandTokens tokens in bfloat16, as AMX reads them: a BandGroup for each 32 columns.
inline constexpr int kBandTokens = 16;

struct alignas(64) BandGroup {
  uint16_t values[kGroup / 2][kBandTokens][2];  // column 2i + j of token t is [i][t][j]
};

// From this many tokens on, bands are quicker than integers.
inline constexpr int kLeastBandTokens = 6;

// sums[t * stride + j] is the product of token t and weight row j. The stride is a multiple of kTileRows,
// and what lies between the last row and the stride may be overwritten.
struct Products {
  float* sums;
  int stride, tokens;
};

inline constexpr int kBlockQueries = 64;

// One head of one token, normalized, rotated and scaled.
struct alignas(64) Query {
  float values[kMaxHeadSize];
  int begin, end;  // the keys that it sees; neither decreases from one query to the next
  float sink;      // one more score in the softmax, with no value; -infinity for none
  float* output;
};

// The cache of one key-value head.
struct HeadCache {
  const float *keys, *values;  // [length, size]
  int size;                    // a multiple of 16
};

struct Kernels {
  const char* name;

  // For the two half types.
  void (*widen)(const void* from, DType type, int64_t count, float* to);
  void (*shorten)(const float* from, int64_t count, DType type, void* to);

  // One chunk of a row.
  void (*decode)(const Matrix& weights, int row, int column, float* to);
  void (*quantize)(const float* row, int columns, Int16Chunk* to);

  // For quantized weights only.
  void (*multiply_int16)(const Matrix& weights, const Int16Chunk* const* tokens, Products out);
  void (*multiply_float)(const Matrix& weights, DType round_weights, const float* const* tokens,
                         Products out);

  // `up` is null for the form without a gate. `to` may be `gate`.
  void (*activate)(const Activation& activation, const float* gate, const float* up, int count, float* to);
  void (*add_scaled)(const float* from, float factor, int count, float* to);

  // For up to kBlockQueries queries. A `softcap` of 0 is none.
  void (*attend)(const Query* queries, int count, const HeadCache& cache, float softcap);

  // Only AMX has these. Quantized weights are rounded to bfloat16; the bands of `tokens` follow each other.
  void (*pack_band)(const float* const* tokens, int columns, BandGroup* to) = nullptr;
  void (*multiply_bands)(const Matrix& weights, const BandGroup* tokens, Products out) = nullptr;
};

extern const Kernels kScalarKernels, kAvx2Kernels, kAvx512Kernels, kNeonKernels;
Kernels amx_kernels();
Kernels dotprod_kernels();
Kernels i8mm_kernels();

// The widest set that this machine runs, or the one that SPILLWAY_CPU_ISA names. Throws if that is unknown
// or unavailable, so a first call belongs outside any parallel loop.
const Kernels& kernels();

}  // namespace spillway::cpu
