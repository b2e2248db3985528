// The product for up to 8 routes a task, where there are many tiles of 16 weight rows for each
// multiprocessor.
//
// A block keeps its routes' whole input rows in shared memory. Each warp then takes tiles of its own, one
// after another, through a private ring of panels. So no warp waits for another, and a block lives long
// enough that its start costs little.
#pragma once

#include "cuda/product/lane_sums.cuh"
#include "cuda/product/outputs.cuh"

namespace spillway::cuda {

template <class F>
inline constexpr int kTilePanelBytes = kWarpRows * Panels<F>::pitch(1);

// Like `copy_async_if`, and L2 fetches the whole line. A panel's rows are too short for memory to be
// efficient.
__device__ __forceinline__ void copy_async_with_line(bool wanted, void* shared, const void* global) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(int(wanted))
               : "memory");
}

// A warp's stream of weights: the panels of one tile, then those of the next. Lanes 4g to 4g + 3 copy the
// rows that they decode, g and g + 8.
template <class F>
class PanelStream {
 public:
  __device__ PanelStream(const Product& p, const Tile& tile, unsigned lane, int first_row, int end_row)
      : p_(p), tile_(tile), lane_(lane), first_row_(first_row), end_row_(end_row) {
    find_rows();
  }

  // Starts copying the next panel, as one batch, which is empty after the last.
  __device__ void fetch(uint8_t* stage, int panels) {
    if (first_row_ < end_row_) {
      const int offset = panel_ * P::kBytes, mine = lane_ % 4 * 16;
      const int bytes = F::kElements == kPanel ? P::kBytes : min(P::row_bytes(p_) - offset, P::kBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int start = mine - P::skew(low_bits(rows_[i]), panel_);
        const uint8_t* const from = rows_[i] + place_in_row<F>(offset + start);
        uint8_t* const to = stage + (lane_ / 4 + 8 * i) * P::pitch(1) + mine;
#pragma unroll
        for (int at = 0; at < P::chunks(1) * 16; at += 64)
          copy_async_with_line(start + at < bytes, to + at, from + at * kBundle<F>);
      }
      if (++panel_ == panels) {
        panel_ = 0;
        first_row_ += outputs_per_warp(p_);
        find_rows();
      }
    }
    commit_copies();
  }

 private:
  using P = Panels<F>;

  __device__ void find_rows() {
    for (int i = 0; i < 2; ++i) rows_[i] = tile_.row<F>(p_, first_row_, lane_ / 4 + 8 * i).codes;
  }

  const Product& p_;
  const Tile& tile_;
  const unsigned lane_;
  int first_row_, panel_ = 0;
  const int end_row_;
  const uint8_t* rows_[2];
};

template <class F, class T, int kRoutes>
class SharedInputs {
 public:
  static constexpr int kStages = Crew::kStages, kWarpBytes = Crew::warp_bytes(PanelSize::of<F>(), kRoutes);

  __device__ SharedInputs(const Product& p, const Crew& crew, const Tile& tile, int block_row)
      : p_(p),
        crew_(crew),
        tile_(tile),
        count_(tile.count),
        first_row_(block_row + warp_ * crew.turns * outputs_per_warp(p)),
        end_row_(min(first_row_ + crew.turns * outputs_per_warp(p), p.bank.rows)),
        route_(tile.route(p, min(lane_, count_ - 1))) {}

  __device__ void run() {
    PanelStream<F> weights(p_, tile_, lane_, first_row_, end_row_);
    for (int stage = 0; stage < kStages; ++stage) weights.fetch(stage_at(stage), crew_.panels);
    if (p_.pending == Product::Pending::input) await_previous();
    fetch_inputs();

    int stage = 0;
#pragma unroll 1
    for (int first_row = first_row_; first_row < end_row_; first_row += outputs_per_warp(p_)) {
      const Affine affine = Affine::of_tile(p_, tile_.expert, first_row, lane_ % kWarpRows);
      write(add_panels(weights, stage, first_row), affine, first_row);
    }
  }

 private:
  using P = Panels<F>;
  using Sums = LaneSums<F, T, kRoutes>;

  __device__ uint8_t* inputs() const { return memory_ + kZeroBytes; }
  __device__ uint8_t* stage_at(int stage) const {
    return inputs() + crew_.panels * crew_.input_bytes + warp_ * kWarpBytes + stage * kTilePanelBytes<F>;
  }

  // A warp copies a panel of a route at a time, with zeros past the end of the row.
  __device__ void fetch_inputs() const {
    constexpr int kChunk = 16 / sizeof(T);
    const unsigned columns = p_.bank.columns;
    const unsigned input_row = p_.routes_per_row == 1 ? route_ : unsigned(route_) / p_.routes_per_row;
    if (warp_ == 0) reinterpret_cast<uint4*>(memory_)[lane_] = {};
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const T* const row = static_cast<const T*>(p_.input) +
                           uint64_t{__shfl_sync(kAllLanes, input_row, i)} * unsigned(p_.input_pitch);
#pragma unroll 1
      for (int panel = warp_; panel < crew_.panels; panel += crew_.warps) {
        const unsigned column = panel * kPanel + lane_ * kChunk;
        copy_async(inputs() + panel * crew_.input_bytes + i * kInputPitch<T> + lane_ * 16, row + column,
                   column < columns ? 16 : 0);
      }
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
  }

  __device__ Sums add_panels(PanelStream<F>& weights, int& stage, int first_row) const {
    const WeightRow<F> rows[2] = {tile_.row<F>(p_, first_row, lane_ / 4),
                                  tile_.row<F>(p_, first_row, lane_ / 4 + 8)};
    const unsigned group = lane_ % 4 * 2;
    const auto row_of = [&](int i) { return rows[i / 2]; };
    const auto groups_of = [&](int panel) {
      return [=](int i) { return int(panel * kPanelGroups + group + i % 2); };
    };
    StoredScales<F, 4> stored;
    stored.load(p_.bank.scaling, row_of, groups_of(0));
    PanelInputs<T, kRoutes> panel_inputs(inputs(), memory_, lane_, count_);
    Sums mine;
#pragma unroll 1
    for (int panel = 0; panel < crew_.panels; ++panel) {
      const auto scales = stored.convert(p_.bank.scaling, row_of, groups_of(panel));
      stored.load(p_.bank.scaling, row_of, groups_of(panel + 1));
      await_copies<kStages - 1>();
      __syncwarp();
      const auto staged = [&](int i) {
        return stage_at(stage) + (lane_ / 4 + 8 * i) * P::pitch(1) + P::skew(low_bits(rows[i].codes), panel);
      };
      if (P::is_ragged(p_, panel)) {
        for (int i = 0; i < 2; ++i) P::clear_tail(p_, panel, staged(i), lane_ % 4, 4);
      }
      const auto unpack = [&](int i, int step) {
        const auto codes = F::unpack(staged(i), group + step);
        return step ? scales.complete(2 * i + 1, codes) : scales.complete(2 * i, codes);
      };
      mine.add_panel(unpack, panel_inputs, false);
      __syncwarp();
      weights.fetch(stage_at(stage), crew_.panels);
      stage = stage == kStages - 1 ? 0 : stage + 1;
      panel_inputs.move(crew_.input_bytes);
    }
    return mine;
  }

  __device__ void write(const Sums& mine, Affine affine, int first_row) const {
    float* const sums = reinterpret_cast<float*>(stage_at(kStages));
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      if (i >= count_) break;
      sums[i * kWarpRows + mine.row_of(lane_)] = mine.row_total(i, lane_);
    }
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < count_; first += 2) {
      const int place = first + lane_ / kWarpRows, index = lane_ % kWarpRows;
      const float y = sums[min(place, count_ - 1) * kWarpRows + index];
      write_row<T>(p_, affine(y), place < count_, __shfl_sync(kAllLanes, route_, place), first_row, index);
    }
    __syncwarp();
  }

  const Product& p_;
  const Crew& crew_;
  const Tile& tile_;
  const unsigned lane_ = kept(threadIdx.x % kWarp) % kWarp;
  const int warp_ = uniform(threadIdx.x / kWarp);
  uint8_t* const memory_ = shared_memory<128>();
  const int count_, first_row_, end_row_;
  const int route_;  // lane i has route i
};

// A multiprocessor has registers for 24 warps with two routes, and else for 16.
template <class F, class T, int kRoutes>
__global__ void __maxnreg__(kRoutes == 2 ? 80 : 128)
    shared_inputs_kernel(const __grid_constant__ Product p, const __grid_constant__ Crew crew) {
  begin_product(p);
  const Tile tile(p, kFewRows);
  const int first_row = tile.cpu_rows + blockIdx.x * crew.warps * crew.turns * outputs_per_warp(p);
  if (tile.count > 0 && first_row < p.bank.rows) {
    // Hits finish while the previous kernel waits for the misses.
    if (tile.missed && p.pending == Product::Pending::missed_experts) await_previous();
    SharedInputs<F, T, kRoutes>(p, crew, tile, first_row).run();
  }
  end_product();
}

}  // namespace spillway::cuda
