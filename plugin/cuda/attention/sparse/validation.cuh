// Checks a token's lengths and selection. The attention is safe without this, which only tells the caller.
#pragma once

#include "cuda/attention/sparse/token.cuh"

namespace spillway::cuda {

// The least of all findings is reported. Up to `position`, their numbers are those of the status.
enum class Finding : int32_t {
  count = 1,
  padding,
  negative_index,
  index_past_end,
  repeated_index,
  future_index,
  length,
  position,
  scale,
  cursor,
  none
};

// Repeats are found with a bit for each place, in as many passes as that takes.
SPILLWAY_SHARED int bitmap_bytes(const SparseAttention& s) {
  const int places = s.selects_auxiliary ? s.auxiliary.capacity : s.dense.present.capacity;
  return std::min(places / 128 + 1, 2048) * sizeof(uint4);
}

class Validation {
 public:
  __device__ Validation(const SparseAttention& problem, const Token& token) : s(problem), token_(token) {}

  // A block makes the call.
  __device__ void run(uint4* bitmap, int32_t* finding) {
    __shared__ int least;
    if (threadIdx.x == 0) least = int(Finding::none);
    __syncthreads();
    if (token_.index == 0 && p.quantization.type != CacheType::plain) check_scales();
    if (token_.fits) {
      check_place();
      check_selection(bitmap);
    } else {
      note(Finding::length, Fault::sequence_length, p.lengths.last[token_.sequence.entry]);
    }
    if (found_ != Finding::none) atomicMin(&least, int(found_));
    __syncthreads();
    if (threadIdx.x == 0) *finding = least;
  }

 private:
  __device__ void note(Finding finding, Fault::Code fault = Fault::none, int64_t value = 0) {
    if (!s.status && fault != Fault::none && found_ == Finding::none) report(p.fault, fault, value);
    if (s.status || fault != Fault::none) found_ = std::min(found_, finding);
  }

  __device__ void check_scales() {
    for (int i = threadIdx.x; i < p.kv_heads * p.head_size; i += blockDim.x) {
      for (const float scale : {p.quantization.keys.data[i], p.quantization.values.data[i]}) {
        if (!(scale > 0 && isfinite(scale))) note(Finding::scale);
      }
    }
  }

  __device__ void check_place() {
    if (threadIdx.x > 0) return;
    if (const int64_t row = token_.position(p); p.rotary.pairs > 0 && (row < 0 || row >= p.rotary.length))
      note(Finding::position, Fault::position, row);
    if (!token_.agrees)
      note(Finding::cursor, Fault::sequence_length, s.committed[token_.sequence.entry * s.committed_stride]);
  }

  __device__ void check_selection(uint4* bitmap) {
    const int count = s.counts[token_.index];
    if (count < 0 || count > s.width) return note(Finding::count, Fault::sequence_length, count);
    const int length = s.selects_auxiliary ? s.auxiliary.capacity : token_.sequence.total;
    const int seen = s.selects_auxiliary ? length : token_.sequence.past + token_.own + 1;
    const int32_t* const indices = s.indices + int64_t{token_.index} * s.width;
    const int bits = bitmap_bytes(s) * 8;
    for (int first = 0; first == 0 || first < seen; first += bits) {
      __syncthreads();
      for (int i = threadIdx.x; i * 128 < min(bits, seen - first); i += blockDim.x) bitmap[i] = {};
      __syncthreads();
      constexpr int kBatch = 8;
      for (int done = threadIdx.x; done < s.width; done += kBatch * blockDim.x) {
        int batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) batch[i] = indices[min(done + i * blockDim.x, s.width - 1)];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int at = done + i * blockDim.x, index = batch[i];
          if (at >= count) {
            if (at < s.width && index != -1) note(Finding::padding);
            continue;
          }
          const unsigned place = unsigned(index) - first, bit = 1u << place % 32;
          if (unsigned(index) < seen &&
              (place >= bits || !(atomicOr(reinterpret_cast<unsigned*>(bitmap) + place / 32, bit) & bit)))
            continue;
          note(index < 0         ? Finding::negative_index
               : index >= length ? Finding::index_past_end
               : index >= seen   ? Finding::future_index
                                 : Finding::repeated_index,
               Fault::index_out_of_range, index);
        }
      }
    }
  }

  const SparseAttention& s;
  const Attention& p = s.dense;
  const Token& token_;
  Finding found_ = Finding::none;
};

// A warp makes the call, once all tokens have been checked.
__device__ inline void write_status(const int32_t* findings, int tokens, int32_t* status) {
  int least = int(Finding::none);
#pragma unroll 4
  for (int i = threadIdx.x % kWarp; i < tokens; i += kWarp) least = min(least, findings[i]);
  const auto finding = Finding(__reduce_min_sync(kAllLanes, least));
  if (threadIdx.x % kWarp > 0) return;
  *status = finding == Finding::none     ? 0
            : finding == Finding::cursor ? 9
            : finding == Finding::scale  ? 10
                                         : int(finding);
}

}  // namespace spillway::cuda
