// The product for up to 8 routes a task.
//
// This is a split-K matrix-vector product. A block owns 16 weight rows and takes them in rounds, in each of
// which every warp computes one panel of 256 columns:
//
//               |            round 0            |            round 1            |
//      16 rows  | warp 0 | warp 1 | ... | warp w | warp 0 | warp 1 | ... | warp w |  ->  a sum for each warp
//
// Rounds arrive through a ring of stages in shared memory. A launch lasts a few microseconds, so the number
// of instructions between the previous kernel's end and the last store counts as much as memory does.
#pragma once

#include "cuda/product/barrier.cuh"
#include "cuda/product/lane_sums.cuh"
#include "cuda/product/outputs.cuh"

namespace spillway::cuda {

// What one warp works out for all.
template <class F>
struct alignas(128) Board {
  uint4 zeros[kZeroBytes / 16];
  WeightRow<F> rows[kWarpRows];
  Affine affines[kWarpRows];
  int routes[kFewRows];
  Barrier arrived[kMostStages];
};

template <class F>
inline constexpr bool kInBulk = kHasBulkCopies && kBundle<F> == 1;

// Like `copy_async` but through L1, for bytes that every block asks for.
__device__ __forceinline__ void copy_async_cached(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(bytes)
               : "memory");
}

template <class F, class T, int kRoutes>
class FewRows {
 public:
  __device__ FewRows(const Product& p, const Ring& ring) : p_(p), ring_(ring) {
    if (warp_ == 0) {
      board_.zeros[lane_] = {};
      if (lane_ < kMostStages)
        board_.arrived[lane_].prepare(blockDim.x + (kInBulk<F> ? kWarpRows : blockDim.x));
#pragma unroll 1
      for (int at = 4 * lane_; at < ring.sum_count; at += 4 * kWarp)
        store_vector(sums() + at, Vector<float>{});
    }
  }

  __device__ void run(const Tile& tile, int first_row) {
    count_ = kRoutes == 1 ? 1 : tile.count;
    const int route = tile.route(p_, min(lane_, count_ - 1));
    if (warp_ == 0 && lane_ < kWarpRows) board_.rows[lane_] = tile.row<F>(p_, first_row, lane_);
    __syncthreads();

    // Weights load while the previous kernel computes the input. Else the input goes first, or it would
    // queue.
    input_row_ = p_.routes_per_row == 1 ? route : unsigned(route) / p_.routes_per_row;
    if (!waits()) fetch_inputs(0, 0, ring_.stages);
#pragma unroll 1
    for (int stage = 0; stage < ring_.stages; ++stage) fetch_weights(stage, stage);
    if (warp_ == ring_.warps - 1) {
      const unsigned index = lane_ % kWarpRows;
      prefetch_scales(p_, board_.rows[index], lane_ / kWarpRows, 2);
      const Affine affine = Affine::of_tile(p_, tile.expert, first_row, index);
      if (lane_ < kWarpRows) board_.affines[index] = affine;
      if (lane_ < kRoutes) board_.routes[lane_] = route;
    }
    const LaneSums<F, T, kRoutes> mine = add_rounds();

#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      if (i % 2 == 0 && i >= count_) break;
      const float sum = mine.row_total(i, lane_);
      if (lane_ % 2 == 0) sums()[(i * kWarpRows + mine.row_of(lane_)) * ring_.sum_pitch + warp_] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (int first = 2 * warp_; first < count_; first += 2 * ring_.warps) {
      write(first_row, kRoutes == 1 ? 0 : first + lane_ / kWarpRows);
      if (kRoutes == 1) break;
    }
  }

 private:
  using P = Panels<F>;
  static_assert(sizeof(Board<F>) == Ring::kBoardBytes);

  __device__ bool waits() const { return p_.pending == Product::Pending::input; }
  __device__ uint8_t* stage_at(int stage) const {
    return memory_ + sizeof board_ + stage * ring_.stage_bytes;
  }
  __device__ float* sums() const { return reinterpret_cast<float*>(stage_at(ring_.stages)); }
  __device__ uint8_t* inputs_at(int stage) const {
    return stage_at(stage) + kWarpRows * ring_.weight_pitch + warp_ * ring_.warp_input_bytes;
  }

  // A warp starts bulk copies one after another, so the warps divide the rows. Without them, two lanes take
  // neighbouring chunks, which stay neighbours where rows are interleaved, and the warps divide the span.
  __device__ void fetch_weights(int round, int stage) const {
    if (kInBulk<F> && !copies_row_) return;
    const int index = kInBulk<F> ? lane_ : lane_ / 2, first = round * ring_.warps;
    const uint8_t* const row = board_.rows[index].codes;
    const int start = first * P::kBytes - P::skew(low_bits(row), first);
    const int bytes = min((first + ring_.warps) * P::kBytes, P::row_bytes(p_)) - start;
    uint8_t* const to = stage_at(stage) + index * ring_.weight_pitch;
    if constexpr (kInBulk<F>) {
      board_.arrived[stage].arrive_with_copy(to, row + start, (bytes + 15) & ~15);
    } else {
#pragma unroll 1
      for (int at = warp_ * 128 + lane_ % 2 * 16; at < bytes; at += ring_.warps * 128) {
        const uint8_t* const from = row + place_in_row<F>(start + at);
#pragma unroll
        for (int more = 0; more < 128; more += 32)
          copy_async_if(at + more < bytes, to + at + more, from + place_in_row<F>(more));
      }
      board_.arrived[stage].arrive_after_copies();
    }
  }

  // A warp copies its own panel of some rounds, with zeros past the end of the row.
  __device__ void fetch_inputs(int round, int stage, int rounds) const {
    constexpr int kChunk = 16 / sizeof(T);
    const unsigned columns = p_.bank.columns;
    const T* rows[kRoutes];
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      rows[i] = static_cast<const T*>(p_.input) +
                uint64_t{kRoutes == 1 ? input_row_ : __shfl_sync(kAllLanes, input_row_, i)} *
                    unsigned(p_.input_pitch);
    }
    unsigned column = (round * ring_.warps + warp_) * kPanel + lane_ * kChunk;
    uint8_t* to = inputs_at(stage) + lane_ * 16;
    if (round == 0 && waits()) await_previous();
#pragma unroll 1
    for (const int end = stage + rounds; stage < end;
         ++stage, to += ring_.stage_bytes, column += ring_.warps * kPanel) {
#pragma unroll
      for (int i = 0; i < kRoutes; ++i) {
        if (i > 0 && i % 2 == 0 && i >= count_) break;
#pragma unroll
        for (int at = 0; at < kPanel; at += kWarp * kChunk)
          copy_async_cached(to + i * kInputPitch<T> + at * sizeof(T), rows[i] + column + at,
                            column + at < columns ? 16 : 0);
      }
      board_.arrived[stage].arrive_after_copies();
    }
  }

  __device__ LaneSums<F, T, kRoutes> add_rounds() const {
    const WeightRow<F>* const rows = board_.rows + lane_ / 4;
    const unsigned addresses[2] = {low_bits(rows[0].codes), low_bits(rows[8].codes)}, group = lane_ % 4 * 2;
    const auto row_of = [&](int i) { return rows[i / 2 * 8]; };
    const auto groups_of = [&](int panel) {
      return [=](int i) { return int(panel * kPanelGroups + group + i % 2); };
    };
    StoredScales<F, 4> stored;
    stored.load(p_.bank.scaling, row_of, groups_of(warp_));
    uint8_t* weights = stage_at(0) + warp_ * P::kBytes + lane_ / 4 * ring_.weight_pitch;
    PanelInputs<T, kRoutes> inputs(inputs_at(0), memory_, lane_, count_);
    LaneSums<F, T, kRoutes> mine;
    if (waits()) fetch_inputs(0, 0, ring_.stages);

#pragma unroll 1
    for (int round = 0, stage = 0, turn = 0;;) {
      const int first = round * ring_.warps, panel = first + warp_;
      const auto scales = stored.convert(p_.bank.scaling, row_of, groups_of(panel));
      if (round + 1 < ring_.rounds) stored.load(p_.bank.scaling, row_of, groups_of(panel + ring_.warps));
      board_.arrived[stage].wait(turn);
      if (panel >= ring_.panels) break;
      const auto staged = [&](int i) {
        return weights + 8 * i * ring_.weight_pitch + P::skew(addresses[i], first);
      };
      if (P::is_ragged(p_, panel)) {
        for (int i = 0; i < 2; ++i) P::clear_tail(p_, panel, staged(i), lane_ % 4, 4);
      }
      const auto unpack = [&](int i, int step) {
        const auto codes = F::unpack(staged(i), group + step);
        return step ? scales.complete(2 * i + 1, codes) : scales.complete(2 * i, codes);
      };
      mine.add_panel(unpack, inputs, p_.round_weights);
      if (++round == ring_.rounds) break;
      if (const int next = round - 1 + ring_.stages; next < ring_.rounds) {
        __syncthreads();
        fetch_weights(next, stage);
        fetch_inputs(next, stage, 1);
      }
      int move = ring_.stage_bytes;
      if (++stage == ring_.stages) move -= stage * move, stage = 0, ++turn;
      weights += move, inputs.move(move);
    }
    return mine;
  }

  // Half a warp writes the rows of one route.
  __device__ void write(int first_row, int place) const {
    const int index = lane_ % kWarpRows, route = board_.routes[place];
    const float* const parts = sums() + (place * kWarpRows + index) * ring_.sum_pitch;
    float y = 0;
#pragma unroll
    for (int first = 0; first < kMostWarps; first += 4) {
      const auto four = first == 0 || first < ring_.warps ? load_vector<4>(parts + first) : Vector<float>{};
      y += (four.at[0] + four.at[1]) + (four.at[2] + four.at[3]);
    }
    if constexpr (kWeightsCanOverflow<F, T> && F::kCodeBits == 0) {
      if (!isfinite(y) && place < count_) y = unrounded_sum<T>(p_, board_.rows[index], route);
    }
    const bool wanted = kRoutes == 1 ? lane_ < kWarpRows : place < count_;
    write_row<T>(p_, board_.affines[index](y), wanted, route, first_row, index);
  }

  const Product& p_;
  const Ring& ring_;
  const unsigned lane_ = kept(threadIdx.x % kWarp) % kWarp;
  const int warp_ = uniform(threadIdx.x / kWarp);
  uint8_t* const memory_ = shared_memory<128>();
  Board<F>& board_ = *reinterpret_cast<Board<F>*>(memory_);
  const bool copies_row_ = lane_ < kWarpRows && lane_ % ring_.warps == warp_;
  int count_;
  unsigned input_row_;  // lane i has that of route i
};

// With 80 registers a multiprocessor holds 24 warps, enough for the blocks of an expert layer.
template <class F, class T, int kRoutes>
__global__ void __maxnreg__(kRoutes == 1 && F::kCodeBits ? 80 : 128)
    few_rows_kernel(const __grid_constant__ Product p, const __grid_constant__ Ring ring) {
  FewRows<F, T, kRoutes> block(p, ring);
  begin_product(p);
  const Tile tile(p, kFewRows);
  const int first_row = blockIdx.x * outputs_per_warp(p);
  if (tile.count > 0 && first_row >= tile.cpu_rows) {
    // Hits finish while the previous kernel waits for the misses.
    if (tile.missed && p.pending == Product::Pending::missed_experts) await_previous();
    block.run(tile, first_row);
  }
  end_product();
}

}  // namespace spillway::cuda
