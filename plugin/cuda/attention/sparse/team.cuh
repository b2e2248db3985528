// Half a warp normalizes and rotates one head in float32, whatever it came from and wherever it goes.
#pragma once

#include "cuda/runtime/tiles.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {

struct alignas(kVectorBytes) Floats {
  float at[kChunk];
};

template <class T>
__device__ __forceinline__ Floats load_floats(const T* from) {
  constexpr int kSize = kVectorBytes / sizeof(T);
  Floats result;
#pragma unroll
  for (int first = 0; first < kChunk; first += kSize) {
    const uint4 bits = *reinterpret_cast<const uint4*>(from + first);
    for (int i = 0; i < kSize; ++i) result.at[first + i] = reinterpret_cast<const T*>(&bits)[i];
  }
  return result;
}

template <class T>
__device__ __forceinline__ uint4 pack_floats(const Floats& x) {
  return {pack<T>(x.at[0], x.at[1]), pack<T>(x.at[2], x.at[3]), pack<T>(x.at[4], x.at[5]),
          pack<T>(x.at[6], x.at[7])};
}

__device__ __forceinline__ void store_floats(void* data, DType type, int64_t index, const Floats& x) {
  if (type == DType::f32) {
    *reinterpret_cast<Floats*>(static_cast<float*>(data) + index) = x;
  } else {
    static_cast<uint4*>(data)[index / kChunk] =
        type == DType::f16 ? pack_floats<__half>(x) : pack_floats<__nv_bfloat16>(x);
  }
}

// One position's row of the rotary tables.
template <class T>
struct Angles {
  const T *cos, *sin;
  int pairs;   // none for no rotation
  int offset;  // into the head
  bool interleaved;
  int second;  // how much further in the tables the angle of a pair's second element is
};

class Team {
 public:
  static constexpr int kLanes = 16, kPerBlock = 16, kThreads = kLanes * kPerBlock;

  static constexpr int shared_bytes(int head_size) { return kPerBlock * head_size * sizeof(float); }
  static __device__ int index() { return threadIdx.x / kLanes; }

  __device__ Team(void* shared, int head_size)
      : head_(static_cast<float*>(shared) + index() * head_size), size_(head_size) {}

  // Calls body(column) for this lane's chunks.
  template <class Body>
  __device__ __forceinline__ void each_column(Body body) const {
    for (int column = lane() * kChunk; column < size_; column += kLanes * kChunk) body(column);
  }

  // `load(column)` gives a chunk of the head. There is no norm without a `weight`.
  template <class T, class Load>
  __device__ __forceinline__ void prepare(Load load, const T* weight, float epsilon,
                                          const Angles<T>& angles) {
    if (lane() < angles.pairs) prefetch(angles.cos + lane()), prefetch(angles.sin + lane());
    float squares = 0;
    each_column([&](int column) {
      const Floats gains = weight ? load_floats(weight + column) : Floats{1, 1, 1, 1, 1, 1, 1, 1};
      Floats x = load(column);
      for (int i = 0; i < kChunk; ++i) squares += x.at[i] * x.at[i], x.at[i] *= gains.at[i];
      *reinterpret_cast<Floats*>(head_ + column) = x;
    });
    for (int step = kLanes / 2; step > 0; step /= 2) squares += __shfl_xor_sync(lanes(), squares, step);
    factor_ = weight ? rsqrtf(squares / size_ + epsilon) : 1;
    __syncwarp(lanes());
#pragma unroll 2
    for (int pair = lane(); pair < angles.pairs; pair += kLanes) {
      float* const first = head_ + angles.offset + (angles.interleaved ? 2 * pair : pair);
      float* const second = first + (angles.interleaved ? 1 : angles.pairs);
      const float a = *first, b = *second;
      *first = a * float(angles.cos[pair]) - b * float(angles.sin[pair]);
      *second = b * float(angles.cos[pair + angles.second]) + a * float(angles.sin[pair + angles.second]);
    }
    __syncwarp(lanes());
  }

  // Of the prepared head; a lane reads only its own.
  __device__ __forceinline__ Floats chunk(int column) const {
    Floats x = *reinterpret_cast<const Floats*>(head_ + column);
    for (float& each : x.at) each *= factor_;
    return x;
  }

  static __device__ int lane() { return threadIdx.x % kLanes; }
  static __device__ unsigned lanes() { return 0xffffu << (threadIdx.x & kLanes); }

 private:
  float* head_;
  int size_;
  float factor_;
};

}  // namespace spillway::cuda
