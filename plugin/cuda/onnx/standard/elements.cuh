// Loads and stores of several elements whose type is known only when the kernel runs. A kernel is then
// compiled for the few types that it computes in, and not for the many that tensors have.
#pragma once

#include <algorithm>
#include <utility>

#include "cuda/onnx/standard/numbers.cuh"
#include "cuda/onnx/standard/types.h"
#include "cuda/runtime/vector.cuh"
#include "cuda/runtime/walk.h"

namespace spillway::cuda {

// Calls `body` with a value of the type, which is one of `kTypes`.
template <TypeSet kTypes, class Body>
__device__ __forceinline__ void visit_type(DType type, Body&& body) {
#define SPILLWAY_TYPE(name, T)                 \
  if constexpr (has(kTypes, DType::name)) {    \
    if (type == DType::name) return body(T()); \
  }
  SPILLWAY_TYPE(f16, __half)
  SPILLWAY_TYPE(f32, float)
  SPILLWAY_TYPE(bf16, __nv_bfloat16)
  SPILLWAY_TYPE(boolean, bool)
  SPILLWAY_TYPE(i64, int64_t)
  SPILLWAY_TYPE(i32, int32_t)
  SPILLWAY_TYPE(u8, uint8_t)
  SPILLWAY_TYPE(i8, int8_t)
  SPILLWAY_TYPE(u16, uint16_t)
  SPILLWAY_TYPE(i16, int16_t)
  SPILLWAY_TYPE(u32, uint32_t)
  SPILLWAY_TYPE(u64, uint64_t)
  SPILLWAY_TYPE(f64, double)
#undef SPILLWAY_TYPE
  __builtin_unreachable();
}

// Calls `body` with an unsigned word of that many bytes, a power of two from kLeast to kMost.
template <int kLeast, int kMost, class Body>
SPILLWAY_SHARED void visit_word(int bytes, Body&& body) {
  if constexpr (kLeast < kMost) {
    if (bytes != kMost) return visit_word<kLeast, kMost / 2>(bytes, body);
  }
  using Short = std::conditional_t<kMost == 1, uint8_t, uint16_t>;
  using Long = std::conditional_t<kMost == 4, uint32_t, std::conditional_t<kMost == 8, uint64_t, uint4>>;
  body(std::conditional_t<kMost <= 2, Short, Long>{});
}

// The widest word whose size divides both addresses and every number or-ed into `sizes`.
inline int widest_word(const void* to, const void* from, int64_t sizes) {
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | sizes |
                               kVectorBytes);
}

// The types that sums and maxima are taken of in C.
template <class C>
inline constexpr TypeSet kSummedIn = std::is_integral_v<C> ? kIntegers | kBool
                                     : sizeof(C) == 4      ? kFloats
                                                           : set_of(DType::f64);

constexpr DType sum_type(DType type) {
  return is_float(type) ? DType::f32 : type == DType::f64 ? type : DType::i64;
}

template <class Body>
void visit_sum_type(DType type, Body&& body) {
  is_float(type) ? body(float{}) : type == DType::f64 ? body(double{}) : body(int64_t{});
}

// Up to N neighbouring positions of a walk's operand `a`.
template <int N>
struct Run {
  const Walk& walk;
  int64_t position;
  int count;            // fewer than N only where the walk ends
  int in_row;           // so many lie in the row of the first
  int64_t first, rest;  // the offset of number i is one of these plus i strides, if there are only two rows

  __device__ Run(const Walk& whole, int64_t start)
      : walk(whole), position(start), count(min(walk.count - start, int64_t{N})) {
    const Walk::Axis& inner = walk.axes[0];
    in_row = count, first = rest = start * inner.stride.a;
    if (walk.rank == 1) return;
    in_row = min(inner.extent - inner.by_extent.remainder(start), int64_t{N});
    first = walk.locate(start).a;
    if (in_row < count) rest = walk.locate(start + in_row).a - in_row * inner.stride.a;
  }
};

template <class T, int N>
inline constexpr int kPiece = std::min<int>(N, kVectorBytes / sizeof(T));

template <int N, class T>
__device__ __forceinline__ bool has_pieces(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % (kPiece<T, N> * sizeof(T)) == 0;
}

template <class Word, class Bits, int N>
__device__ __forceinline__ void load_run(const Word* data, const Run<N>& run, Bits (&bits)[N]) {
  const int64_t stride = run.walk.axes[0].stride.a;
  const Word *first = data + run.first, *rest = data + run.rest;
  if (run.in_row == N && stride == 1 && has_pieces<N>(first)) {
    constexpr int kSize = kPiece<Word, N>;
#pragma unroll
    for (int i = 0; i < N; i += kSize) {
      const auto piece = load_vector<kSize>(first + i);
#pragma unroll
      for (int j = 0; j < kSize; ++j) bits[i + j] = piece.at[j];
    }
  } else if (run.in_row == run.count && stride == 0) {
    const Bits only = *first;
#pragma unroll
    for (int i = 0; i < N; ++i) bits[i] = only;
  } else if (run.walk.rank == 1 || run.walk.axes[0].extent >= N) {
#pragma unroll
    for (int i = 0; i < N; ++i) bits[i] = i < run.count ? (i < run.in_row ? first : rest)[i * stride] : 1;
  } else {
#pragma unroll 1
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int j = 1; j < N; ++j) bits[j - 1] = bits[j];  // an index that varies would leave the registers
      bits[N - 1] = i < run.count ? data[run.walk.locate(run.position + i).a] : 1;
    }
  }
}

// The elements of a run, as C. Those past its end are harmless as divisors.
template <class C, TypeSet kTypes, int N>
__device__ __forceinline__ void fetch(const void* data, DType type, int bytes, const Run<N>& run,
                                      C (&values)[N]) {
  std::conditional_t<sizeof(C) == 8, uint64_t, uint32_t> bits[N] = {};
  constexpr int kLeast = kTypes & kIntegers ? 1 : kTypes & kFloats ? 2 : 8;
  visit_word<kLeast, sizeof(C)>(
      bytes, [&]<class Word>(Word) { load_run(static_cast<const Word*>(data), run, bits); });
  constexpr TypeSet kTooWide = sizeof(C) == 8 ? 0 : set_of(DType::i64, DType::u64, DType::f64);
  visit_type<kTypes & ~kTooWide>(type, [&]<class T>(T) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      std::conditional_t<std::is_same_v<T, bool>, uint8_t, T> element;
      memcpy(static_cast<void*>(&element), &bits[i], sizeof element);
      values[i] = convert<C>(element);
    }
  });
}

// Stores the first `count` values as elements of `type`, `stride` apart from `offset` on.
template <TypeSet kTypes, class C, int N>
__device__ __forceinline__ void put(void* data, DType type, int64_t offset, int64_t stride, int count,
                                    const C (&values)[N]) {
  visit_type<kTypes>(type, [&]<class T>(T) {
    constexpr int kSize = kPiece<T, N>;
    T* to = static_cast<T*>(data) + offset;
    Vector<T, kSize> pieces[N / kSize];
#pragma unroll
    for (int i = 0; i < N; ++i) pieces[i / kSize].at[i % kSize] = convert<T>(values[i]);
    if (N > 1 && count == N && stride == 1 && has_pieces<N>(to)) {
#pragma unroll
      for (int i = 0; i < N / kSize; ++i) store_vector(to + i * kSize, pieces[i]);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) to[i * stride] = pieces[i / kSize].at[i % kSize];
      }
    }
  });
}

// The threads of a block that share a line of a tensor: 2^size_log of them, 2^spacing_log apart.
struct Team {
  int size_log, spacing_log;

  static constexpr int kThreads = 256;

  // Neighbouring threads are in one team.
  static Team adjacent(int64_t wanted, int most) { return {log_of(wanted, most), 0}; }
  // Neighbouring threads are in different teams.
  static Team interleaved(int64_t wanted, int most) {
    const int log = log_of(wanted, most);
    return {log, log_of(kThreads, kThreads) - log};
  }
  static int log_of(int64_t wanted, int most) {
    return std::bit_width(static_cast<unsigned>(std::clamp<int64_t>(wanted, 1, most) - 1));
  }

  SPILLWAY_SHARED int size() const { return 1 << size_log; }
  SPILLWAY_SHARED int spacing() const { return 1 << spacing_log; }
  int threads() const { return std::max(size(), kThreads); }
  int64_t blocks(int64_t lines) const { return ceil_div(lines, threads() >> size_log); }

  __device__ int member() const { return threadIdx.x >> spacing_log & (size() - 1); }
  __device__ int64_t line(int64_t block) const {
    return block * (blockDim.x >> size_log) +
           (spacing_log ? threadIdx.x & (spacing() - 1) : threadIdx.x >> size_log);
  }
};

}  // namespace spillway::cuda
