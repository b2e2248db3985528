// The recurrence 16 tokens at a time, on Tensor Cores: the delta rule's WY form, which without recall is
// Mamba-2's "state space dual". With the rows Q, K and V of a chunk as they lie in memory, and the state S
// before it:
//   Y = V - diag(recall) K S;   output = diag(read) Q S + Mix Y;   S = decay S + K' (Update Y).
// The factors do not depend on S, so one kernel finds them for all chunks at once, and a second walks along.
// That one multiplies in TF32, which holds either half type exactly and has float's range. Whatever else goes
// into the state is split into two terms, which together keep 21 bits.
#include <algorithm>

#include "cuda/recurrent/parts.cuh"
#include "cuda/runtime/tiles.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda::recurrence {
namespace {

constexpr int kSpan = 16;  // tokens in a chunk
constexpr int kKeys = 128;

struct alignas(16) Factors {
  float update[2][kSpan][8], mix[2][kSpan][8];  // element (t, s) is at [s / 8][t][s % 8]
  float recall[kSpan], read[kSpan], decay;
};

// Products of a chunk's rows with each other.
struct alignas(16) Grams {
  static constexpr int kPitch = kSpan + 4;

  float key_key[kSpan][kPitch], query_key[kSpan][kPitch], query_query[kSpan][kPitch];
};

template <class T>
__device__ void find_grams(const Recurrence& p, const Heads& heads, int token, int rows, Grams& grams) {
  using Words = Vector<uint32_t>;
  constexpr int kSteps = kKeys / (4 * kChunk);
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  // The order of the keys does not matter, so each lane takes 16 bytes that lie together.
  Words queries[kSteps][2] = {}, keys[kSteps][2] = {};
  for (int i = 0; i < kSteps; ++i) {
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + g, key = (4 * i + t) * kChunk;
      if (row >= rows || key >= p.key_size) continue;
      queries[i][half] =
          *reinterpret_cast<const Words*>(row_of<T>(p.query, token + row, heads.query, p.key_size) + key);
      keys[i][half] =
          *reinterpret_cast<const Words*>(row_of<T>(p.key, token + row, heads.key, p.key_size) + key);
    }
  }
  const auto product = [&](const Words(&a)[kSteps][2], const Words(&b)[kSteps][2], auto& result) {
    for (int octet = 0; octet < 2; ++octet) {
      float sums[4] = {};
      for (int i = 0; i < kSteps; ++i) {
        for (int j = 0; j < 4; j += 2) {
          mma<T>(sums, {a[i][0].at[j], a[i][1].at[j], a[i][0].at[j + 1], a[i][1].at[j + 1]},
                 b[i][octet].at[j], b[i][octet].at[j + 1]);
        }
      }
      for (int i = 0; i < 4; ++i) result[i / 2 * 8 + g][8 * octet + 2 * t + i % 2] = sums[i];
    }
  };
  product(keys, keys, grams.key_key);
  product(queries, keys, grams.query_key);
  product(queries, queries, grams.query_query);
  __syncwarp();
}

// A block is one warp, for one chunk and output head. Lanes s and s + 16 stand for token s.
template <class T>
__global__ void __launch_bounds__(kWarp) factors_kernel(const Recurrence p, int end, Factors* all_factors) {
  __shared__ Grams grams;
  const Heads heads(p);
  const int s = threadIdx.x % kSpan;
  const bool upper = threadIdx.x >= kSpan;
  await_previous();
  const Piece piece = find_piece(p.sequences, blockIdx.x, kSpan);
  const int token = piece.sequence.start + piece.offset,
            rows = min(piece.sequence.length, end) - piece.offset;
  if (rows <= 0 || piece.sequence.length < p.shortest) return;
  find_grams<T>(p, heads, token, rows, grams);

  const Recurrence::Gates& gates = p.gates;
  float decay = 1, beta = s < rows;
  const HeadSteps steps(p, heads.value);
  if (s < rows && gates.decay) {
    const float raw = load_float(gates.decay, gates.type, decay_index(p, token + s, heads.value));
    if (p.steps.rate) {
      beta = steps.step(p, raw);
      decay = steps.decay(beta);
    } else {
      const bool fused = gates.activation != gates.none;
      decay =
          decay_factor(gates, raw, fused ? gates.a_log[heads.value] : 0, fused ? gates.bias[heads.value] : 0);
    }
  }
  if (s < rows && gates.beta) {
    beta = load_float(gates.beta, gates.type, beta_index(p, token + s, heads.value));
    if (gates.sigmoid_beta) beta = sigmoid(beta);
  }
  const float key_scale = p.normalize ? inverse_length(grams.key_key[s][s]) : 1;
  const float query_scale = p.scale * (p.normalize ? inverse_length(grams.query_query[s][s]) : 1);
  const float recall_scale = gates.beta ? key_scale : 0;
  __syncwarp();

  // Element (t, s) of each Gram matrix becomes what token t sees of token s's delta. Decays are multiplied:
  // differences of summed logarithms would cancel.
  auto& gram = upper ? grams.query_key : grams.key_key;
  const float row_scale = upper ? query_scale : beta * recall_scale;
  float until_s = 1, since_s = key_scale;
#pragma unroll
  for (int t = 0; t < kSpan; ++t) {
    (t <= s ? until_s : since_s) *= __shfl_sync(kAllLanes, decay, t);
    gram[t][s] *= since_s * __shfl_sync(kAllLanes, row_scale, t, kSpan);
  }
  __syncwarp();

  // Forward substitution gives the share of Y's row s in each token's delta.
  Factors& factors = all_factors[int64_t{blockIdx.y} * gridDim.x + blockIdx.x];
  float shares[kSpan];
#pragma unroll
  for (int t = 0; t < kSpan; ++t) {
    shares[t] = t == s ? beta : 0;
    float mix = t == s ? steps.skip : 0;
#pragma unroll
    for (int i = 0; i < t; ++i) shares[t] -= grams.key_key[t][i] * shares[i];
#pragma unroll
    for (int i = 0; i <= t; ++i) mix += grams.query_key[t][i] * shares[i];
    const float update = shares[t] * __shfl_sync(kAllLanes, since_s, t);
    (upper ? factors.mix : factors.update)[s / 8][t][s % 8] = upper ? mix : update;
  }
  (upper ? factors.read : factors.recall)[s] = until_s * (upper ? query_scale : recall_scale);
  if (threadIdx.x == kSpan - 1) factors.decay = until_s;
}

// The walk holds every matrix transposed, with 16 of the state's columns as its rows, in tiles of mma()'s
// results. Such a tile is also a first operand, if the second has rows 2t and 2t + 1 in place of t and t + 4.
using Tile = Vector<float, 4>;

// `low` is left for the Tensor Core to truncate.
__device__ __forceinline__ void split(float x, uint32_t& high, uint32_t& low) {
  high = (__float_as_uint(x) + 0x1000) & ~0x1fffu;
  low = __float_as_uint(x - __uint_as_float(high));
}

struct SplitTile {
  uint32_t high[4], low[4];

  __device__ SplitTile(const Tile& tile) {
    for (int i = 0; i < 4; ++i) split(tile.at[i % 2 * 2 + i / 2], high[i], low[i]);
  }
};

template <class T>
__device__ __forceinline__ float2 widen(uint32_t word) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
}

__device__ __forceinline__ void add_product(Tile& sums, const uint32_t (&a)[4], float2 b) {
  mma<float>(sums.at, a, __float_as_uint(b.x), __float_as_uint(b.y));
}

// Tokens 8 * octet onwards of (factor Y)', where the factor is lower triangular.
__device__ __forceinline__ Tile transform(const SplitTile (&y)[2], const float (&factor)[2][kSpan][8],
                                          int octet) {
  Tile sums[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (i > octet) continue;
    const float2 b = reinterpret_cast<const float2*>(factor[i][8 * octet])[threadIdx.x % kWarp];
    uint32_t high[2], low[2];
    split(b.x, high[0], low[0]);
    split(b.y, high[1], low[1]);
    mma<float>(sums[i].at, y[i].low, high[0], high[1]);
    mma<float>(sums[i].at, y[i].high, low[0], low[1]);
    mma<float>(sums[i].at, y[i].high, high[0], high[1]);
  }
  for (int i = 0; i < 4; ++i) sums[0].at[i] += sums[1].at[i];
  return sums[0];
}

// A group of warps has 16 columns of the state. Each of its keepers holds them for one part of the keys.
// Its two servers, off the path from chunk to chunk, fetch inputs and write an octet of outputs each.
constexpr int kGroups = kSlab / 16;
constexpr int kParts = 4, kPartKeys = kKeys / kParts;
constexpr int kServerThreads = kGroups * 2 * kWarp, kThreads = kServerThreads + kGroups * kParts * kWarp;
constexpr int kStages = 4;

// Each part's share of K S and Q S, by octet.
struct Terms {
  using Shares = Tile[kParts][kWarp];

  Shares recalled[2], read[2];

  static __device__ Tile sum(const Shares& shares) {
    Tile sums = shares[0][threadIdx.x % kWarp];
    for (int part = 1; part < kParts; ++part) {
      const Tile share = shares[part][threadIdx.x % kWarp];
      for (int i = 0; i < 4; ++i) sums.at[i] += share.at[i];
    }
    return sums;
  }
};

// A chunk in shared memory.
template <class T>
struct Stage {
  T query_rows[kSpan * SharedTile<T, kKeys>::kPitch], key_rows[kSpan * SharedTile<T, kKeys>::kPitch];
  T value_rows[kSpan * SharedTile<T, kSlab>::kPitch];
  Factors factors;

  __device__ SharedTile<T, kKeys> queries() { return {query_rows}; }
  __device__ SharedTile<T, kKeys> keys() { return {key_rows}; }
  __device__ SharedTile<T, kSlab> values() { return {value_rows}; }

  __device__ void fetch(const Recurrence& p, const Heads& heads, int token, int rows, const Factors* from) {
    copy_tile<kSpan, kServerThreads>(queries(), row_of<T>(p.query, token, heads.query, p.key_size),
                                     p.query.stride, rows, p.key_size);
    copy_tile<kSpan, kServerThreads>(keys(), row_of<T>(p.key, token, heads.key, p.key_size), p.key.stride,
                                     rows, p.key_size);
    if (constexpr int kCopies = kSpan * kSlab / kChunk; threadIdx.x < kCopies) {
      const int slab = blockIdx.x * kSlab;
      copy_tile<kSpan, kCopies>(values(), row_of<T>(p.value, token, heads.value, p.value_size) + slab,
                                p.value.stride, rows, p.value_size - slab);
    }
    constexpr int kTiles = sizeof(Factors) / sizeof(Tile);
    for (int first = 0; first < kTiles; first += kServerThreads) {
      const int i = first + threadIdx.x;
      copy_async_if(i < kTiles, reinterpret_cast<Tile*>(&factors) + i,
                    reinterpret_cast<const Tile*>(from) + i);
    }
  }

  // One octet of Y.
  __device__ Tile residual(const Terms& terms, int group, int octet) {
    uint32_t words[4];
    values().load_b(words, 0, 16 * group);
    const float2 top = widen<T>(words[octet]), bottom = widen<T>(words[2 + octet]);
    const float* const recall = factors.recall + 8 * octet + threadIdx.x % 4 * 2;
    const Tile recalled = Terms::sum(terms.recalled[octet]);
    Tile y{top.x, top.y, bottom.x, bottom.y};
    for (int i = 0; i < 4; ++i) y.at[i] -= recall[i % 2] * recalled.at[i];
    return y;
  }
};

template <class T>
struct Walk {
  Stage<T> stages[kStages];
  Terms terms[2][kGroups];  // for chunks in turn, so that each needs one barrier
};

// A keeper's registers.
template <class T>
struct StatePart {
  int part;
  Tile tiles[kPartKeys / 8]{};

  // Calls `move(registers, memory)` for each element that the state has.
  template <class Move>
  __device__ void visit(const Recurrence& p, Recurrence::State state, int head, int column, Move move) {
    if (!state.data) return;
    const int first_key = part * kPartKeys + threadIdx.x % 4 * 2;
    visit_state_type(state, state_origin(p, head), [&]<class Stored>(Stored* data) {
      Stored held[kPartKeys / 2];  // converted apart from the moves, so that no load waits for another
#pragma unroll
      for (int i = 0; i < kPartKeys / 2; ++i) {
        const int key = first_key + i / 4 * 8 + i % 2, at = column + (i & 2) * 4;
        held[i] = tiles[i / 4].at[i % 4];
        if (key < p.key_size && at < p.value_size)
          move(held[i], data[state_offset(p, state.key_major, key, at)]);
      }
      for (int i = 0; i < kPartKeys / 2; ++i) tiles[i / 4].at[i % 4] = held[i];
    });
  }

  // Q S only reaches the output, so the high term is enough for it.
  __device__ void read(Stage<T>& stage, Terms& terms) const {
    Tile recalled[2] = {}, recalled_low[2] = {}, read[2] = {};
#pragma unroll
    for (int key = 0; key < kPartKeys; key += 16) {
      uint32_t key_words[4], query_words[4];
      stage.keys().load_b_transposed(key_words, 0, part * kPartKeys + key);
      stage.queries().load_b_transposed(query_words, 0, part * kPartKeys + key);
      for (int half = 0; half < 2; ++half) {
        const SplitTile a = tiles[key / 8 + half];
        for (int octet = 0; octet < 2; ++octet) {
          const float2 b = widen<T>(key_words[2 * octet + half]);
          add_product(recalled[octet], a.high, b);
          add_product(recalled_low[octet], a.low, b);
          add_product(read[octet], a.high, widen<T>(query_words[2 * octet + half]));
        }
      }
    }
    for (int octet = 0; octet < 2; ++octet) {
      for (int i = 0; i < 4; ++i) recalled[octet].at[i] += recalled_low[octet].at[i];
      terms.recalled[octet][part][threadIdx.x % kWarp] = recalled[octet];
      terms.read[octet][part][threadIdx.x % kWarp] = read[octet];
    }
  }

  __device__ void update(Stage<T>& stage, const SplitTile (&y)[2]) {
    const SplitTile updates[2] = {transform(y, stage.factors.update, 0),
                                  transform(y, stage.factors.update, 1)};
    const float decay = stage.factors.decay;
#pragma unroll
    for (int key = 0; key < kPartKeys; key += 16) {
      uint32_t key_words[4];
      stage.keys().load_b(key_words, 0, part * kPartKeys + key);
      for (int half = 0; half < 2; ++half) {
        Tile sums = {};  // not the state itself: Tensor Cores round towards zero, which would add up
        for (int octet = 0; octet < 2; ++octet) {
          const float2 b = widen<T>(key_words[2 * half + octet]);
          add_product(sums, updates[octet].low, b);
          add_product(sums, updates[octet].high, b);
        }
        Tile& tile = tiles[key / 8 + half];
        for (int i = 0; i < 4; ++i) tile.at[i] = decay * tile.at[i] + sums.at[i];
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    walk_kernel(const Recurrence p, int end, const Factors* factors, int pieces) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Walk<T>*>(memory);
  const Heads heads(p);
  const int warp = threadIdx.x / kWarp, group = warp % kGroups, octet = warp / kGroups;
  const int column = blockIdx.x * kSlab + 16 * group + threadIdx.x % kWarp / 4;
  const bool serves = threadIdx.x < kServerThreads;
  StatePart<T> state{octet - 2};
  await_previous();
  const TokenRange range = tokens_of(p.sequences, blockIdx.z);
  if (!takes(p, range.length)) return;
  end = min(end, range.length);

  factors += int64_t{blockIdx.y} * pieces + first_piece(blockIdx.z, range.start, kSpan);
  const auto fetch = [&](unsigned chunk) {
    if (const int first = chunk * kSpan; first < end) {
      shared.stages[chunk % kStages].fetch(p, heads, range.start + first, end - first, factors + chunk);
    }
    commit_copies();
  };
  if (serves) {
#pragma unroll 1
    for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk);
  } else {
    state.visit(p, p.past, heads.value, column, [](auto& own, const auto& stored) { own = stored; });
  }
  await_copies<kStages - 2>();
  __syncthreads();

  const int output_stride = p.output_heads() * p.value_size, row = 8 * octet + threadIdx.x % 4 * 2;
  T* output = static_cast<T*>(p.output) + int64_t{range.start + row} * output_stride +
              blockIdx.y * p.value_size + column;
  for (unsigned chunk = 0; int(chunk * kSpan) < end; ++chunk) {
    Stage<T>& stage = shared.stages[chunk % kStages];
    Terms& terms = shared.terms[chunk % 2][group];
    serves ? await_copies<kStages - 3>() : state.read(stage, terms);
    __syncthreads();  // after which the next chunk has arrived, and the last one's stage is free
    const SplitTile y[2] = {stage.residual(terms, group, 0), stage.residual(terms, group, 1)};
    if (!serves) {
      state.update(stage, y);
      continue;
    }
    fetch(chunk + kStages - 1);
    const Tile mixed = transform(y, stage.factors.mix, octet), read = Terms::sum(terms.read[octet]);
    for (int i = 0; i < 4; ++i) {
      const float result = stage.factors.read[row + i % 2] * read.at[i] + mixed.at[i];
      if (int(chunk * kSpan) + row + i % 2 < end && column + i / 2 * 8 < p.value_size) {
        output[i % 2 * output_stride + i / 2 * 8] = result;
      }
    }
    output += kSpan * output_stride;
  }
  if (!serves && heads.owns_state) {
    state.visit(p, p.present, heads.value, column, [](const auto& own, auto& stored) { stored = own; });
  }
}

}  // namespace

bool can_chunk(const Recurrence& p) {
  return is_half(p.type) && !p.float_output && !p.gates.decay_by_key && p.key_size <= kKeys &&
         p.key_size % kChunk == 0 && p.value_size % kChunk == 0 &&
         vector_aligned(p.query.data, p.key.data, p.value.data);
}

int64_t chunked_workspace_bytes(const Recurrence& p) {
  return int64_t{count_pieces(p.sequences, kSpan)} * p.output_heads() * sizeof(Factors);
}

void run_chunked(const Recurrence& p, int end, void* workspace, Stream stream) {
  const int pieces = count_pieces(p.sequences, kSpan);
  auto* const factors = static_cast<Factors*>(workspace);
  // Where there are enough multiprocessors, over half the shared memory gives each block its own.
  const dim3 blocks = slab_blocks(p);
  const bool few = int64_t{blocks.x} * blocks.y * blocks.z <= properties().multiprocessors;
  const int reserved = few ? properties().shared_bytes / 2 + 1024 : 0;
  visit_half(p.type, [&]<class T>(T) {
    launch(factors_kernel<T>, {dim3(pieces, p.output_heads()), kWarp}, stream, p, end, factors);
    launch(walk_kernel<T>, {blocks, kThreads, std::max<int>(sizeof(Walk<T>), reserved)}, stream, p, end,
           factors, pieces);
  });
}

}  // namespace spillway::cuda::recurrence
