// Latent attention in which each warp multiplies for itself: decode, and prefill without warpgroups.
//
// One tile serves as keys and as values. Heads are too wide for one warp, so four share 16 rows:
//
//               columns of a query or key                    columns of a value and of the output
//     | warp 0 | warp 1 | warp 2 | warp 3 |  4 x 144         | warp 0 | warp 1 | warp 2 | warp 3 |  4 x 128
//
// Each keeps its columns of the queries in registers, and gets a part of every score. They add these up
// through shared memory, and then all four hold the same softmax.
#pragma once

#include "cuda/attention/decode_cases.cuh"
#include "cuda/attention/latent_inputs.cuh"

namespace spillway::cuda {

struct LatentWarpTiles {
  static constexpr int kParts = 4, kRows = 32, kKeys = 32, kDim = kMaxLatentSize;
  static constexpr int kWarps = kRows / 16 * kParts, kThreads = kWarps * kWarp, kBlockThreads = kThreads;
  static constexpr int kKeyColumns = kDim / kParts, kValueColumns = kMaxHeadSize / kParts;
  static constexpr int kBlocksPerMultiprocessor = 1, kMinSplitTiles = 1;

  template <class T>
  struct Memory {
    T tiles[2][kKeys * SharedTile<T, kDim>::kPitch];  // of keys in turn; the queries pass through the second
    Vector<float> score_parts[kWarps][kKeys / 8][kWarp];
  };
  static constexpr int kSharedBytes = sizeof(Memory<__half>);
  static_assert(kRows <= kKeys && kSharedBytes <= 99 << 10);
};

template <class T, DecodeCase kCase>
__global__ void __launch_bounds__(LatentWarpTiles::kThreads)
    latent_warps_kernel(const __grid_constant__ Attention given, const __grid_constant__ Partials partials) {
  const Attention settled = kCase == DecodeCase::any ? Attention{} : settled_by<kCase>(given);
  const Attention& p = kCase == DecodeCase::any ? given : settled;
  using Tiles = LatentWarpTiles;
  constexpr int kKeys = Tiles::kKeys, kSteps = Tiles::kKeyColumns / 16;
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Tiles::Memory<T>*>(shared);
  const auto tile_in = [&](int slot) { return SharedTile<T, Tiles::kDim>{memory.tiles[slot]}; };
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, part = warp % Tiles::kParts;
  const int warp_row = warp / Tiles::kParts * 16, key_column = part * Tiles::kKeyColumns;

  if (!p.lengths.settled) await_previous();
  const Share<T, Tiles> share(p);
  share.report_misfits();
  share.prefetch_keys(2 * kKeys);
  await_previous();
  if (share.rows <= 0) return;
  const LatentCopy<T, Tiles> copy(p, share);
  const int begin = share.keys.begin, end = share.keys.end;

  uint32_t queries[kSteps][1][4];
  if (begin < end) {
    copy.queries(tile_in(1));
    copy.keys(tile_in(0), begin);
    commit_copies();
    await_copies<0>();
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      tile_in(1).load_a(queries[step][0], warp_row, key_column + 16 * step);
  }

  AttentionRows<T, Tiles::kDim, 1, kKeys, Tiles::kValueColumns> rows;
  share.start(rows, warp_row);
#pragma unroll 1
  for (int first_key = begin, slot = 0; first_key < end; first_key += kKeys, slot ^= 1) {
    await_copies<0>();
    __syncthreads();  // this tile has arrived, and the other slot and the scores' parts are free
    if (first_key + kKeys < end) copy.keys(tile_in(slot ^ 1), first_key + kKeys);
    commit_copies();

    // This warp's part of the scores.
    rows.clear_scores();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t keys[4];
        tile_in(slot).load_b_transposed(keys, key, key_column + 16 * step);
        multiply<T>(rows.scores, key, queries[step], keys);
      }
    }
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      const float (&own)[4] = rows.scores[0][n];
      memory.score_parts[warp][n][lane] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();

    // The whole scores, summed by all four in the same order.
    rows.clear_scores();
#pragma unroll
    for (int other = 0; other < Tiles::kParts; ++other) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const Vector<float> scores = memory.score_parts[warp - part + other][n][lane];
        for (int i = 0; i < 4; ++i) rows.scores[0][n][i] += scores.at[i];
      }
    }
    rows.template weigh<true>(share.adjust(rows, warp_row, first_key));
    rows.decay();
    rows.accumulate(tile_in(slot).from(0, part * Tiles::kValueColumns));
  }
  share.write(rows, warp_row, part * Tiles::kValueColumns, partials);
}

}  // namespace spillway::cuda
