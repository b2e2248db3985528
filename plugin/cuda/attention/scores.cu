// A block multiplies 64 queries of one head by 64 keys, in float32, through tiles of 16 columns in shared
// memory. Each thread has 4 x 4 of the scores, 16 apart.
#include <cfloat>

#include "cuda/attention/scores.h"
#include "cuda/attention/sequence.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

constexpr int kTile = 64, kSide = 16, kEach = kTile / kSide, kDepth = 16;

// What ONNX Runtime's CPU kernels give.
__device__ float hidden_score(const ScoreOutput& output, DType type) {
  if (output.stage == ScoreStage::weights) return -INFINITY;
  if (output.hides_with_zero) return 0;
  return type == DType::f16 ? -65504 : type == DType::bf16 ? -0x1.fep127f : -FLT_MAX;
}

__device__ float finish_score(const Attention& p, const Sequence& sequence, const ScoreOutput& output,
                              int head, int token, int key, float sum) {
  const Scoring& scoring = p.scoring;
  float score = sum * scoring.scale;
  if (output.stage >= ScoreStage::capped && scoring.softcap > 0)
    score = scoring.softcap * tanhf(score / scoring.softcap);
  if (output.stage < ScoreStage::masked) return score;
  const KeyRange seen = sequence.visible(scoring, token);
  const Bias& bias = scoring.bias;
  if (key < seen.begin || key >= seen.end || (bias.data && key >= bias.width))
    return hidden_score(output, p.type);
  if (!bias.data) return score;
  const float added = load_float(bias.data, p.type, bias.strides(sequence.entry, head, token) + key);
  return output.bias_is_mask && added == -INFINITY ? hidden_score(output, p.type) : score + added;
}

__global__ void scores_kernel(const __grid_constant__ Attention p, const ScoreOutput output, void* scores,
                              DType type) {
  __shared__ float queries[kDepth][kTile + 1], keys[kDepth][kTile + 1];
  const int width = output.width, key_tiles = ceil_div(width, kTile);
  const int first_key = blockIdx.x % key_tiles * kTile, first_token = blockIdx.x / key_tiles * kTile;
  const int head = blockIdx.y, entry = blockIdx.z, kv_head = head / (p.heads / p.kv_heads);
  const int x = threadIdx.x, y = threadIdx.y;
  await_previous();

  float sums[kEach][kEach] = {};
  for (int first = 0; first < p.head_size; first += kDepth) {
    const int column = first + x;
    for (int row = y; row < kTile; row += kSide) {
      const int token = min(first_token + row, p.tokens - 1), key = min(first_key + row, width - 1);
      const bool exists = column < p.head_size;
      queries[x][row] =
          exists ? load_float(p.query.data, p.type, p.query.strides(entry, head, token) + column) : 0;
      keys[x][row] =
          exists ? load_float(p.present.keys, p.type, p.present.strides(entry, kv_head, key) + column) : 0;
    }
    __syncthreads();
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      for (int i = 0; i < kEach; ++i) {
        for (int j = 0; j < kEach; ++j) sums[i][j] += queries[d][y + i * kSide] * keys[d][x + j * kSide];
      }
    }
    __syncthreads();
  }

  const Sequence sequence(p, entry);
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    const int token = first_token + y + i / kEach * kSide, key = first_key + x + i % kEach * kSide;
    if (token >= p.tokens || key >= width) continue;
    const int64_t at = ((int64_t{entry} * p.heads + head) * p.tokens + token) * width + key;
    store_float(scores, type, at,
                finish_score(p, sequence, output, head, token, key, sums[i / kEach][i % kEach]));
  }
}

// A warp a row. One that sees no key gets zeros.
__global__ void weights_kernel(const __grid_constant__ Attention p, const ScoreOutput output,
                               const float* scores, int64_t rows) {
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarp, start = row * output.width;
  const int lane = threadIdx.x % kWarp, head = row / p.tokens % p.heads;
  await_previous();
  if (row >= rows) return;
  const float sink = !p.scoring.has_sink ? -INFINITY
                     : p.scoring.sink    ? load_float(p.scoring.sink, p.type, head)
                                         : 0;
  float peak = sink, sum = 0;
  for (int key = lane; key < output.width; key += kWarp) peak = fmaxf(peak, scores[start + key]);
  peak = warp_max(peak);
  for (int key = lane; key < output.width; key += kWarp) sum += expf(scores[start + key] - peak);
  sum = warp_sum(sum) + expf(sink - peak);
  for (int key = lane; key < output.width; key += kWarp)
    store_float(output.data, p.type, start + key,
                peak == -INFINITY ? 0 : expf(scores[start + key] - peak) / sum);
}

}  // namespace

void write_scores(const Attention& p, const ScoreOutput& output, const Scratch& scratch, Stream stream) {
  const int tiles =
      narrow<int>(int64_t{ceil_div(p.tokens, kTile)} * ceil_div(output.width, kTile), "the number of scores");
  const Grid grid{dim3(tiles, p.heads, p.batch), dim3(kSide, kSide)};
  if (output.stage != ScoreStage::weights)
    return launch(scores_kernel, grid, stream, p, output, output.data, p.type);
  const int64_t rows = int64_t{p.batch} * p.heads * p.tokens;
  auto* const scores = static_cast<float*>(scratch(rows * output.width * sizeof(float)));
  launch(scores_kernel, grid, stream, p, output, scores, DType::f32);
  launch(weights_kernel, thread_per_item(rows * kWarp), stream, p, output, scores, rows);
}

}  // namespace spillway::cuda
