// From a block's sums to its outputs.
#pragma once

#include "cuda/product/scales.cuh"

namespace spillway::cuda {

// A weight beyond float16's range makes a sum infinite that need not be. Such sums are computed again.
template <class F, class T>
inline constexpr bool kWeightsCanOverflow = std::is_same_v<T, __half> && !std::is_same_v<F, blocks::F16>;

template <class T, class F>
__device__ __forceinline__ float unrounded_sum(const Product& p, const WeightRow<F>& row, int route) {
  const T* x = static_cast<const T*>(p.input) + int64_t{route / p.routes_per_row} * p.input_pitch;
  float sum = 0;
#pragma unroll 1
  for (int group = 0; group < p.bank.columns / kGroup && isfinite(sum); ++group, x += kGroup) {
    const auto weights = read_group(p, row, group);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) sum = fmaf(weights[i], float(x[i]), sum);
  }
  return sum;
}

// What turns the sums of one row of a bank into its results.
struct Affine {
  float factor, bias;

  __device__ static Affine of(const Bank& bank, int expert, int row) {
    const int at = bank.tensor_row(min(row, bank.rows - 1));
    return {bank.factor_of(expert),
            bank.bias.data ? load_float(bank.bias.of(expert), bank.bias_type, at) : 0};
  }
  // Of row `index` of a warp's 16.
  __device__ static Affine of_tile(const Product& p, int expert, int first_row, unsigned index) {
    return index >= outputs_per_warp(p) ? of(p.up, expert, first_row + index - 8)
                                        : of(p.bank, expert, first_row + index);
  }
  __device__ float operator()(float sum) const { return fmaf(sum, factor, bias); }
};

__device__ __forceinline__ bool is_gated(const Product& p) {
  return p.epilogue == Product::Epilogue::pair || p.epilogue == Product::Epilogue::gate_stored;
}

__device__ __forceinline__ bool activates(const Product& p) {
  return p.epilogue == Product::Epilogue::activate && p.activation.kind != Activation::Kind::identity;
}

// The activation of most models, in a form that the compiler can interleave.
__device__ __forceinline__ bool is_plain_silu(const Activation& a) {
  return a.kind == Activation::Kind::silu && a.alpha == 1 && a.beta == 0 && a.limit == INFINITY;
}
__device__ __forceinline__ float plain_silu(float gate, float up) {
  return Activation{Activation::Kind::silu}(gate)*up;
}

// Each half of a warp writes the 16 rows of one route, if that is `wanted`. A lane has `y` for row `index`.
template <class T>
__device__ __forceinline__ void write_row(const Product& p, float y, bool wanted, int route, int first_row,
                                          int index) {
  const int64_t at = int64_t{route} * p.output_pitch + first_row + index;
  const bool exists = wanted && index < min(outputs_per_warp(p), p.bank.rows - first_row);
  if (is_gated(p) || activates(p)) {
    float up = __shfl_xor_sync(kAllLanes, y, 8);
    if (p.epilogue == Product::Epilogue::gate_stored && exists) up = p.stored_up[at];
    y = !is_gated(p)                  ? p.activation(float(T(y)))
        : is_plain_silu(p.activation) ? plain_silu(y, up)
                                      : p.activation(y, up);
  }
  if (exists && p.epilogue == Product::Epilogue::raw) static_cast<float*>(p.output)[at] = y;
  if (exists && p.epilogue != Product::Epilogue::raw) static_cast<T*>(p.output)[at] = T(y);
}

// The sums of many routes leave through shared memory, to be written by rows.
template <class F, class T, int kWarps>
class SumTable {
 public:
  static constexpr int kRows = kWarps * kWarpRows, kPitch = kRows + 4;
  static constexpr int bytes(int routes) { return routes * kPitch * sizeof(float); }

  __device__ SumTable(const Product& p, const Tile& tile, const int* routes, int first_row, void* memory)
      : p_(p),
        tile_(tile),
        routes_(routes),
        first_row_(first_row),
        table_(static_cast<float*>(memory)),
        end_(tile.count) {}

  // `sums` are a warp's results of `mma` for each 8 routes. The memory may be in use until all warps are
  // here.
  template <int kEighths>
  __device__ void store(const float (&sums)[kEighths][4]) {
    const int lane = threadIdx.x % kWarp;
    float* const mine = table_ + lane % 4 * 2 * kPitch + threadIdx.x / kWarp * kWarpRows + lane / 4;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < 8 * kEighths; first += 8) {
      if (first % 32 == 0 && first >= end_) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mine[(first + i % 2) * kPitch + i / 2 * 8] = sums[first / 8][i];
        overflowed_ |= !isfinite(sums[first / 8][i]) & (first + lane % 4 * 2 + i % 2 < end_);
      }
    }
  }

#if __CUDA_ARCH__ >= 900
  // Where the blocks of a cluster have each taken some of the columns, each adds up some of the routes.
  __device__ void add_across_cluster() {
    const int share = ceil_div(end_, gridDim.z);
    begin_ = blockIdx.z * share, end_ = min(end_, begin_ + share);
    __cluster_barrier_arrive(), __cluster_barrier_wait();
#pragma unroll 1
    for (int i = begin_ + threadIdx.x / kWarp; i < end_; i += kWarps) {
      static_assert(kRows == 4 * kWarp);
      float* const mine = table_ + i * kPitch + threadIdx.x % kWarp * 4;
      Four parts[kMostSplits] = {}, total{};
#pragma unroll
      for (int block = 0; block < kMostSplits; ++block) {
        if (block < gridDim.z)
          parts[block] = *static_cast<const Four*>(__cluster_map_shared_rank(mine, block));
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        for (const Four& part : parts) total.at[j] += part.at[j];
        overflowed_ |= !isfinite(total.at[j]);
      }
      store_vector(mine, total);
    }
    __cluster_barrier_arrive(), __cluster_barrier_wait();  // no block ends while others read its table
  }
#endif

  __device__ void write() {
    if constexpr (kWeightsCanOverflow<F, T>) {
      if (__syncthreads_or(overflowed_)) repair();
    }
    __syncthreads();

    // A thread writes four neighbouring outputs of every so many routes.
    const bool paired = p_.epilogue == Product::Epilogue::pair;
    const int shift = __ffs(kRows / 4) - 1 - paired;
    const int local = (threadIdx.x & ((1 << shift) - 1)) * 4, row = first_row_ + local;
    const float* const source = table_ + (paired ? local / 8 * kWarpRows + local % 8 : local);
    if (row >= p_.bank.rows) return;
    Affine first[4], up[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      first[j] = Affine::of(p_.bank, tile_.expert, row + j);
      if (paired) up[j] = Affine::of(p_.up, tile_.expert, row + j);
    }
    const bool whole = (p_.bank.rows | p_.output_pitch) % 4 == 0 && vector_aligned(p_.output);
    const auto results = [&](int i, int offset, const Affine(&affines)[4]) {
      Four y = load_vector<4>(source + i * kPitch + offset);
      for (int j = 0; j < 4; ++j) y.at[j] = affines[j](y.at[j]);
      return y;
    };
    const auto place = [&](int i) { return int64_t{routes_[i]} * p_.output_pitch + row; };
    int i = begin_ + (threadIdx.x >> shift);
    // The usual epilogues have loops without branches.
    if (whole && p_.epilogue == Product::Epilogue::activate && !activates(p_)) {
#pragma unroll 4
      for (; i < end_; i += kWarps) put<T>(place(i), results(i, 0, first), true, 4);
    } else if (whole && paired && is_plain_silu(p_.activation)) {
#pragma unroll 2
      for (; i < end_; i += 2 * kWarps) {
        Four y = results(i, 0, first);
        const Four ups = results(i, 8, up);
        for (int j = 0; j < 4; ++j) y.at[j] = plain_silu(y.at[j], ups.at[j]);
        put<T>(place(i), y, true, 4);
      }
    }
#pragma unroll 1
    for (; i < end_; i += kWarps * kWarp >> shift) {
      Four y = results(i, 0, first);
      const int count = p_.bank.rows - row;
      if (is_gated(p_)) {
        Four ups{};
        if (paired) ups = results(i, 8, up);
#pragma unroll
        for (int j = 0; j < 4; ++j) ups.at[j] = !paired && j < count ? p_.stored_up[place(i) + j] : ups.at[j];
        for (int j = 0; j < 4; ++j) y.at[j] = p_.activation(y.at[j], ups.at[j]);
      } else if (activates(p_)) {
        for (float& value : y.at) value = p_.activation(float(T(value)));
      }
      p_.epilogue == Product::Epilogue::raw ? put<float>(place(i), y, whole, count)
                                            : put<T>(place(i), y, whole, count);
    }
  }

 private:
  using Four = Vector<float, 4>;

  template <class Out>
  __device__ void put(int64_t at, const Four& values, bool whole, int count) const {
    Out* const to = static_cast<Out*>(p_.output) + at;
    Vector<Out, 4> out;
    for (int j = 0; j < 4; ++j) out.at[j] = Out(values.at[j]);
    if (whole) return store_vector(to, out);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < count) to[j] = out.at[j];
    }
  }

  __device__ void repair() const {
#pragma unroll 1
    for (int at = begin_ * kRows + threadIdx.x; at < end_ * kRows; at += blockDim.x) {
      float& sum = table_[at / kRows * kPitch + at % kRows];
      const int warp_row = first_row_ + at % kRows / kWarpRows * outputs_per_warp(p_);
      if (!isfinite(sum))
        sum = unrounded_sum<T>(p_, tile_.row<F>(p_, warp_row, at % kWarpRows), routes_[at / kRows]);
    }
  }

  const Product& p_;
  const Tile& tile_;
  const int* routes_;
  int first_row_;
  float* table_;
  int begin_ = 0, end_;  // the routes that this block writes
  bool overflowed_ = false;
};

}  // namespace spillway::cuda
