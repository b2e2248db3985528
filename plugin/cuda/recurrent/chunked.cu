// The recurrence 16 tokens at a time, on Tensor Cores: the delta rule's WY form, which without recall is
// Mamba-2's "state space dual". With the rows Q, K and V of a chunk as they lie in memory, and the state S
// before it:
//   Y = V - diag(recall) K S;   output = diag(read) Q S + Mix Y;   S = decay S + K' (Update Y).
// The factors do not depend on S, so one kernel finds them for all chunks at once, and a second walks along.
// That one multiplies in TF32, which holds either half type exactly and has float's range. Whatever else goes
// into the state is split into two terms, which together keep 21 bits.
#include <algorithm>

#include "cuda/recurrent/chunk_factors.cuh"

namespace spillway::cuda::recurrence {
namespace {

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

// A block has 32 columns of one head's state, in two groups of 16. Its warps are specialized. I/O warps fetch
// the chunks, and each writes an octet of outputs, off the path from chunk to chunk. State warps each hold a
// part of S in registers, which they read and update.
//
//                                     columns 0 to 15    columns 16 to 31
//     I/O warps      tokens 0 to 7    warp 0             warp 1
//                    tokens 8 to 15   warp 2             warp 3
//     state warps    keys 0 to 31     warp 4             warp 5
//                    ...
//                    keys 96 to 127   warp 10            warp 11
constexpr int kGroups = kSlab / 16;
constexpr int kParts = 4, kPartKeys = kKeys / kParts;
constexpr int kIoThreads = kGroups * 2 * kWarp, kThreads = kIoThreads + kGroups * kParts * kWarp;
constexpr int kStages = 4;

// Each part's share of K S and Q S, by octet.
struct PartialProducts {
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

// Starts copying from global to shared memory, by all the I/O warps.
template <class Object>
__device__ __forceinline__ void fetch_whole(Object& to, const Object& from) {
  constexpr int kTiles = sizeof(Object) / sizeof(Tile);
  for (int first = 0; first < kTiles; first += kIoThreads) {
    const int i = first + threadIdx.x;
    copy_async_if(i < kTiles, reinterpret_cast<Tile*>(&to) + i, reinterpret_cast<const Tile*>(&from) + i);
  }
}

// What a stage has on top where each key has its own decay.
template <class T, bool kByKey>
struct KeyDecays {};

template <class T>
struct alignas(16) KeyDecays<T, true> {
  T late_key_rows[kSpan * SharedTile<T, kKeys>::kPitch];
  float decays[kKeys];
};

// A chunk in shared memory.
template <class T, bool kByKey>
struct Stage : KeyDecays<T, kByKey> {
  T query_rows[kSpan * SharedTile<T, kKeys>::kPitch], key_rows[kSpan * SharedTile<T, kKeys>::kPitch];
  T value_rows[kSpan * SharedTile<T, kSlab>::kPitch];
  Factors factors;

  __device__ SharedTile<T, kKeys> queries() { return {query_rows}; }
  __device__ SharedTile<T, kKeys> keys() { return {key_rows}; }
  __device__ SharedTile<T, kSlab> values() { return {value_rows}; }

  __device__ SharedTile<T, kKeys> late_keys() {
    if constexpr (kByKey)
      return {this->late_key_rows};
    else
      return keys();
  }
  __device__ float decay(int key) const {
    if constexpr (kByKey)
      return this->decays[key];
    else
      return factors.decay;
  }

  __device__ void fetch(const Recurrence& p, const Heads& heads, int token, int rows, const Factors* from,
                        const DecayedRows<T>* decayed) {
    if constexpr (kByKey) {
      copy_tile<kSpan, kIoThreads>(queries(), decayed->queries[0], kKeys, kSpan, kKeys);
      copy_tile<kSpan, kIoThreads>(keys(), decayed->keys[0], kKeys, kSpan, kKeys);
      copy_tile<kSpan, kIoThreads>(late_keys(), decayed->late_keys[0], kKeys, kSpan, kKeys);
      fetch_whole(this->decays, decayed->decays);
    } else {
      copy_tile<kSpan, kIoThreads>(queries(), row_of<T>(p.query, token, heads.query, p.key_size),
                                   p.query.stride, rows, p.key_size);
      copy_tile<kSpan, kIoThreads>(keys(), row_of<T>(p.key, token, heads.key, p.key_size), p.key.stride, rows,
                                   p.key_size);
    }
    if (constexpr int kCopies = kSpan * kSlab / kChunk; threadIdx.x < kCopies) {
      const int slab = blockIdx.x * kSlab;
      copy_tile<kSpan, kCopies>(values(), row_of<T>(p.value, token, heads.value, p.value_size) + slab,
                                p.value.stride, rows, p.value_size - slab);
    }
    fetch_whole(factors, *from);
  }

  // One octet of Y.
  __device__ Tile residual(const PartialProducts& partials, int group, int octet) {
    uint32_t words[4];
    values().load_b(words, 0, 16 * group);
    const float2 top = widen<T>(words[octet]), bottom = widen<T>(words[2 + octet]);
    const float* const recall = factors.recall + 8 * octet + threadIdx.x % 4 * 2;
    const Tile recalled = PartialProducts::sum(partials.recalled[octet]);
    Tile y{top.x, top.y, bottom.x, bottom.y};
    for (int i = 0; i < 4; ++i) y.at[i] -= recall[i % 2] * recalled.at[i];
    return y;
  }
};

template <class T, bool kByKey>
struct Walk {
  Stage<T, kByKey> stages[kStages];
  PartialProducts partials[2][kGroups];  // for chunks in turn, so that each needs one barrier
};

// A state warp's registers.
template <class T, bool kByKey>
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
  __device__ void read(Stage<T, kByKey>& stage, PartialProducts& partials) const {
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
      partials.recalled[octet][part][threadIdx.x % kWarp] = recalled[octet];
      partials.read[octet][part][threadIdx.x % kWarp] = read[octet];
    }
  }

  __device__ void update(Stage<T, kByKey>& stage, const SplitTile (&y)[2]) {
    const SplitTile updates[2] = {transform(y, stage.factors.update, 0),
                                  transform(y, stage.factors.update, 1)};
#pragma unroll
    for (int key = 0; key < kPartKeys; key += 16) {
      uint32_t key_words[4];
      stage.late_keys().load_b(key_words, 0, part * kPartKeys + key);
      for (int half = 0; half < 2; ++half) {
        Tile sums = {};  // not the state itself: Tensor Cores round towards zero, which would add up
        for (int octet = 0; octet < 2; ++octet) {
          const float2 b = widen<T>(key_words[2 * half + octet]);
          add_product(sums, updates[octet].low, b);
          add_product(sums, updates[octet].high, b);
        }
        Tile& tile = tiles[key / 8 + half];
        const int own = part * kPartKeys + key + half * 8 + threadIdx.x % 4 * 2;
        const float decays[2] = {stage.decay(own), stage.decay(own + 1)};
        for (int i = 0; i < 4; ++i) tile.at[i] = decays[i % 2] * tile.at[i] + sums.at[i];
      }
    }
  }
};

template <class T, bool kByKey>
__global__ void __launch_bounds__(kThreads) walk_kernel(const Recurrence p, int end, const Factors* factors,
                                                        const DecayedRows<T>* decayed, int pieces) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Walk<T, kByKey>*>(memory);
  const Heads heads(p);
  const int warp = threadIdx.x / kWarp, group = warp % kGroups, octet = warp / kGroups;
  const int column = blockIdx.x * kSlab + 16 * group + threadIdx.x % kWarp / 4;
  const bool is_io = threadIdx.x < kIoThreads;
  StatePart<T, kByKey> state{octet - 2};
  await_previous();
  const TokenRange range = tokens_of(p.sequences, blockIdx.z);
  if (!takes(p, range.length)) return;
  end = min(end, range.length);

  // 1. The I/O warps fill the ring of chunks, while the state warps load S.
  const int64_t first_chunk = int64_t{blockIdx.y} * pieces + first_piece(blockIdx.z, range.start, kSpan);
  factors += first_chunk, decayed += first_chunk;
  const auto fetch = [&](unsigned chunk) {
    if (const int first = chunk * kSpan; first < end) {
      shared.stages[chunk % kStages].fetch(p, heads, range.start + first, end - first, factors + chunk,
                                           decayed + chunk);
    }
    commit_copies();
  };
  if (is_io) {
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
    Stage<T, kByKey>& stage = shared.stages[chunk % kStages];
    PartialProducts& partials = shared.partials[chunk % 2][group];
    // 2. Each state warp gives its part of K S and Q S.
    if (is_io) {
      await_copies<kStages - 3>();
    } else {
      state.read(stage, partials);
    }
    __syncthreads();  // after which the next chunk has arrived, and the last one's stage is free

    // 3. Every warp forms Y. From it, the state warps update S and the I/O warps write the output.
    const SplitTile y[2] = {stage.residual(partials, group, 0), stage.residual(partials, group, 1)};
    if (!is_io) {
      state.update(stage, y);
      continue;
    }
    fetch(chunk + kStages - 1);
    const Tile mixed = transform(y, stage.factors.mix, octet),
               read = PartialProducts::sum(partials.read[octet]);
    for (int i = 0; i < 4; ++i) {
      const float result = stage.factors.read[row + i % 2] * read.at[i] + mixed.at[i];
      if (int(chunk * kSpan) + row + i % 2 < end && column + i / 2 * 8 < p.value_size) {
        output[i % 2 * output_stride + i / 2 * 8] = result;
      }
    }
    output += kSpan * output_stride;
  }
  if (!is_io && heads.owns_state) {
    state.visit(p, p.present, heads.value, column, [](const auto& own, auto& stored) { stored = own; });
  }
}

}  // namespace

// Decays by key are left to a model's own layers: rounded rows would cost the operators' states their
// precision.
bool can_chunk(const Recurrence& p) {
  return is_half(p.type) && !p.float_output && (!p.gates.decay_by_key || p.slots.data) &&
         p.key_size <= kKeys && p.key_size % kChunk == 0 && p.value_size % kChunk == 0 &&
         vector_aligned(p.query.data, p.key.data, p.value.data);
}

int64_t chunked_workspace_bytes(const Recurrence& p) {
  const int64_t each = sizeof(Factors) + (p.gates.decay_by_key ? sizeof(DecayedRows<__half>) : 0);
  return each * count_pieces(p.sequences, kSpan) * p.output_heads();
}

void run_chunked(const Recurrence& p, int end, void* workspace, Stream stream) {
  const int pieces = count_pieces(p.sequences, kSpan);
  auto* const factors = static_cast<Factors*>(workspace);
  // Where there are enough multiprocessors, over half the shared memory gives each block its own.
  const dim3 blocks = slab_blocks(p);
  const bool few = int64_t{blocks.x} * blocks.y * blocks.z <= properties().multiprocessors;
  const int reserved = few ? properties().shared_bytes / 2 + 1024 : 0;
  visit_half(p.type, [&]<class T>(T) {
    const dim3 chunks(pieces, p.output_heads());
    auto* const decayed = reinterpret_cast<DecayedRows<T>*>(factors + int64_t{pieces} * p.output_heads());
    const auto walk = [&](auto kernel, int bytes) {
      launch(kernel, {blocks, kThreads, std::max(bytes, reserved)}, stream, p, end, factors, decayed, pieces);
    };
    if (p.gates.decay_by_key) {
      launch(factors_by_key_kernel<T>, {chunks, kSpan * kSlices}, stream, p, end, factors, decayed);
      walk(walk_kernel<T, true>, sizeof(Walk<T, true>));
    } else {
      launch(factors_kernel<T>, {chunks, kWarp}, stream, p, end, factors);
      walk(walk_kernel<T, false>, sizeof(Walk<T, false>));
    }
  });
}

}  // namespace spillway::cuda::recurrence
