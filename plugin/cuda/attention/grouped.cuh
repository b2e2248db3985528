// Writes and reads the rows of a grouped cache, which problems/attention.h describes.
#pragma once

#include "cuda/attention/sequence.cuh"
#include "cuda/runtime/mma.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {

// The four lanes that have the chunks of a group call this together.
template <class T>
__device__ __noinline__ void store_grouped(problems::GroupedRows rows, int size, uint8_t* row, int column,
                                           Vector<T> chunk) {
  constexpr float kLargestHalf = 65504;
  const unsigned lanes = 0xfu << (threadIdx.x % kWarp & ~3);
  float low = kLargestHalf, high = -kLargestHalf;
  for (int i = 0; i < kChunk; ++i) low = fminf(low, chunk.at[i]), high = fmaxf(high, chunk.at[i]);
  for (int apart = 1; apart < 4; apart *= 2) {
    low = fminf(low, __shfl_xor_sync(lanes, low, apart));
    high = fmaxf(high, __shfl_xor_sync(lanes, high, apart));
  }
  const float least = float(__half(low)), step = float(__half(fmaxf(high - least, 0) / rows.largest_code()));
  uint64_t codes = 0;
  for (int i = 0; i < kChunk; ++i) {
    const int code = step > 0 ? __float2int_rn((float(chunk.at[i]) - least) / step) : 0;
    codes |= uint64_t(max(0, min(code, rows.largest_code()))) << i * rows.bits;
  }
  uint8_t* const to = row + rows.code_offset(column);
  if (rows.bits == 8) *reinterpret_cast<uint64_t*>(to) = codes;
  if (rows.bits == 4) *reinterpret_cast<uint32_t*>(to) = codes;
  if (column % rows.kGroup == 0)
    *reinterpret_cast<uint32_t*>(row + rows.pair_offset(size, column)) = pack<__half>(step, least);
}

// From a chunk's codes in the first words, and its group's pair in the third, to its eight values.
template <class T>
__device__ __forceinline__ uint4 widen_grouped(problems::GroupedRows rows, uint4 stored) {
  const float2 pair = __half22float2(reinterpret_cast<const __half2&>(stored.z));
  const uint32_t even = stored.x & 0x0f0f0f0f, odd = stored.x >> 4 & 0x0f0f0f0f;
  const uint32_t low = rows.bits == 8 ? stored.x : __byte_perm(even, odd, 0x5140);
  const uint32_t high = rows.bits == 8 ? stored.y : __byte_perm(even, odd, 0x7362);
  const auto value = [&](uint32_t word, int byte) {  // by the mantissa of 2^23
    return fmaf(__uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - 0x1p23f, pair.x, pair.y);
  };
  const auto two = [&](uint32_t word, int byte) { return pack<T>(value(word, byte), value(word, byte + 1)); };
  return {two(low, 0), two(low, 2), two(high, 0), two(high, 2)};
}

}  // namespace spillway::cuda
