// What precedes a sparse attention: queries are prepared, keys and values appended, and selections checked.
#pragma once

#include "cuda/attention/sparse/team.cuh"
#include "cuda/attention/sparse/validation.cuh"

namespace spillway::cuda {

// A query for a quantized cache takes on the scales of its keys.
__device__ inline void store_query(const Attention& p, const Team& team, DType type, ScaledQueries to,
                                   int64_t head, int kv_head, bool quantized) {
  const auto scaled = [&](int column) {
    Floats x = team.chunk(column);
    if (quantized) {
      for (int i = 0; i < kChunk; ++i) x.at[i] *= scale_of(p, false, kv_head, column + i);
    }
    return x;
  };
  float largest = 0x1p-100f;
  team.each_column([&](int column) {
    for (const float each : scaled(column).at) largest = fmaxf(largest, fabsf(each));
  });
  const unsigned exponent = __reduce_max_sync(Team::lanes(), __float_as_uint(largest)) & 0x7f800000;
  const float unit = __uint_as_float(exponent), inverse = 1 / unit;
  team.each_column([&](int column) {
    Floats x = scaled(column);
    for (float& each : x.at) each *= inverse;
    store_floats(to.data, type, head * p.head_size + column, x);
  });
  if (Team::lane() == 0) to.factors[head] = unit * p.scoring.scale;
}

__device__ inline void store_key(const SparseAttention& s, const Team& team, bool values, int kv_head,
                                 int64_t offset) {
  const Attention& p = s.dense;
  void* const cache = values ? p.present.values : p.present.keys;
  team.each_column([&](int column) {
    const Floats x = team.chunk(column);
    if (s.cache_type != DType::i8) return store_floats(cache, s.cache_type, offset + column, x);
    Vector<int8_t, kChunk> codes;
    for (int i = 0; i < kChunk; ++i)
      codes.at[i] = max(-128, min(__float2int_rn(x.at[i] / scale_of(p, values, kv_head, column + i)), 127));
    store_vector(static_cast<int8_t*>(cache) + offset + column, codes);
  });
}

// A row of blocks has some heads of each token, a team to a head. With `validates`, the last row checks.
template <class T>
__global__ void __launch_bounds__(Team::kThreads)
    new_tokens_kernel(const __grid_constant__ SparseAttention s, const __grid_constant__ SparseWork work) {
  extern __shared__ uint4 shared[];
  const Attention& p = s.dense;
  await_previous();
  const Token token(s, blockIdx.x);
  if (s.validates && blockIdx.y == gridDim.y - 1)
    return Validation(s, token).run(shared, work.findings + token.index);
  if (!s.validates && blockIdx.x == 0 && blockIdx.y == 0) {
    for (int entry = threadIdx.x; entry < p.batch; entry += Team::kThreads)
      Sequence(p, entry).report_misfit(p);
  }

  const int item = blockIdx.y * Team::kPerBlock + Team::index();
  if (!token.live() || item >= p.heads + (p.value.data ? 2 : 1) * p.kv_heads) return;
  const Part part = item < p.heads ? Part::query : item < p.heads + p.kv_heads ? Part::key : Part::value;
  const int head = part == Part::query ? item : (item - p.heads) % p.kv_heads;
  const Heads& heads = part == Part::query ? p.query : part == Part::key ? p.key : p.value;
  const Sequence& sequence = token.sequence;
  const int64_t offset = part == Part::query ? 0
                         : p.pages.slots     ? new_offset(p, sequence, {part, token.own, head})
                                             : token.offset_of(p, head, sequence.past + token.own);

  Angles<T> angles{};
  if (p.rotary.pairs > 0 && part != Part::value) {
    const Rotary& rotary = p.rotary;
    const int64_t row = rotary.by_token ? token.index : token.position(p);
    if (row >= 0 && row < rotary.length) {
      angles = {static_cast<const T*>(rotary.cos) + row * rotary.pairs,
                static_cast<const T*>(rotary.sin) + row * rotary.pairs, rotary.pairs, rotary.offset,
                rotary.interleaved};
    } else if (!s.validates) {
      report(p.fault, Fault::position, row);
    }
  }
  const bool half = (part == Part::value ? s.value_type : p.type) == DType::f16;
  const __half* const from = static_cast<const __half*>(heads.data) +
                             heads.strides(sequence.entry, head, sequence.first + token.own);
  Team team(shared, p.head_size);
  team.prepare(
      [&](int column) {
        return half ? load_floats(from + column)
                    : load_floats(reinterpret_cast<const __nv_bfloat16*>(from) + column);
      },
      static_cast<const T*>(heads.norm_weight), heads.epsilon, angles);

  if (part != Part::query) {
    if (offset != kUnmapped) store_key(s, team, part == Part::value, head, offset);
    return;
  }
  const int versions = work.queries[0].data == work.queries[1].data ? 1 : 2;
#pragma unroll 1
  for (int i = 0; i < versions; ++i) {
    store_query(p, team, work.type, work.queries[i], int64_t{token.index} * p.heads + head,
                head / (p.heads / p.kv_heads), i == 0 && s.cache_type == DType::i8);
  }
}

}  // namespace spillway::cuda
