// What each instruction set provides. Nothing here allocates, throws or uses threads.
#pragma once

#include "formats/experts.h"
#include "problems/attention.h"

namespace spillway::cpu {

// Rows are walked in chunks of this many columns. The last chunk of a row may be shorter.
inline constexpr int kChunk = 256;

// The most tokens of one kernel call. Their activations stay in L2.
inline constexpr int kBlockTokens = 128;

// From this many tokens on, the vector kernels may decode weights into tiles of up to kTileRows rows.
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
  SplitCodes paired;                 // in the vector kernels' paired order
  int16_t quartered[4][kChunk / 4];  // as 16-bit lanes split a stream of nibbles: code i is [i % 4][i / 4]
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
  float values[kMaxLatentSize];
  int begin, end;  // the keys that it sees; neither decreases from one query to the next
  float sink;      // one more score in the softmax, with no value; -infinity for none
  float* output;
  // If not null, this takes the logarithm of the softmax's sum, by which results over other keys are joined.
  float* log_sum;
};

// The cache of one key-value head.
struct HeadCache {
  const float *keys, *values;  // [length, size], or so in each page
  int size, value_size;        // multiples of 16; a value is the start of its row
  const int32_t* pages;        // for each kPageTokens keys; or null
  int64_t page_step;

  struct Row {
    const float *key, *value;
  };
  const Row* selected = nullptr;  // where only these are seen

  int64_t offset(int64_t key) const {
    return pages ? pages[key / kPageTokens] * page_step + key % kPageTokens * size : key * size;
  }
  Row row(int64_t key) const {
    return selected ? selected[key] : Row{keys + offset(key), values + offset(key)};
  }
};

// One token of the delta rule for one head: each row of S is multiplied by its decay;
// delta = beta * (value - S' key); S += key delta'; output = S' query.
struct DeltaToken {
  const float *query, *key, *value, *decays;
  const float* decayed_key;  // the key times the decays
  float beta;
  float *delta, *output;
};

inline void delta_rule_for_column(const DeltaToken& token, int size, int column, float* state) {
  float recalled = 0, output = 0;
  for (int k = 0; k < size; ++k) recalled += state[k * size + column] * token.decayed_key[k];
  const float delta = token.beta * (token.value[column] - recalled);
  for (int k = 0; k < size; ++k) {
    float& element = state[k * size + column];
    element = element * token.decays[k] + token.key[k] * delta;
    output += element * token.query[k];
  }
  token.delta[column] = delta;
  token.output[column] = output;
}

// to[r] = keep[r] * to[r] + a[r] * b for each of `rows` rows, where `a` is [rows, depth] and `b` [depth,
// width].
struct FloatProduct {
  struct Operand {
    const float* data;
    int64_t pitch;  // from row to row
  };

  Operand a, b;
  float* to;
  int64_t to_pitch;
  int rows, depth, width;
  const float* keep = nullptr;  // null overwrites

  void compute_element(int row, int column) const {
    float sum = 0, &result = to[row * to_pitch + column];
    for (int k = 0; k < depth; ++k) sum += a.data[row * a.pitch + k] * b.data[k * b.pitch + column];
    result = keep ? keep[row] * result + sum : sum;
  }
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

  // `up` is null for the form without a gate. `to` may be either. The kind may also be the sigmoid.
  void (*activate)(const Activation& activation, const float* gate, const float* up, int count, float* to);
  void (*add_scaled)(const float* from, float factor, int count, float* to);

  // For up to kBlockQueries queries. A `softcap` of 0 is none.
  void (*attend)(const Query* queries, int count, const HeadCache& cache, float softcap);

  // The state is [size, size], with a row for each element of the key.
  void (*delta_rule)(const DeltaToken& token, int size, float* state);

  // For small matrices, which stay in the caches.
  void (*multiply_add)(const FloatProduct& product);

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
