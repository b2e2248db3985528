// Where keys and values are, and how a quantized cache stores them.
#pragma once

#include <cuda_fp8.h>

#include "cuda/attention/grouped.cuh"
#include "cuda/runtime/tiles.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {

inline constexpr int64_t kUnmapped = -1;

// The offset in elements of a place among all pages'.
__device__ __forceinline__ int64_t offset_in_pages(const Attention& p, int page, int kv_head, int place) {
  return unsigned(page) < unsigned(p.pages.count) ? p.present.strides(page, kv_head, place) : kUnmapped;
}

__device__ __forceinline__ int page_index(const Pages& pages, unsigned place) {
  return uint64_t{place} * pages.multiplier >> pages.shift;
}

__device__ __forceinline__ int page_of(const Attention& p, const Sequence& sequence, int place) {
  return p.pages.table[int64_t{sequence.entry} * p.pages.per_entry + page_index(p.pages, place)];
}

__device__ __forceinline__ void check_index(const Attention& p, int index, int64_t count) {
  if (index < -1 || index >= count) report(p.fault, Fault::index_out_of_range, index);
}

// The offset in elements of one of a sequence's keys or values.
__device__ __forceinline__ int64_t cache_offset(const Attention& p, const Sequence& sequence, int kv_head,
                                                int place, bool values = false) {
  if (!p.pages.table) return p.cache_strides(values)(sequence.entry, kv_head, sequence.first + place);
  return offset_in_pages(p, page_of(p, sequence, place), kv_head,
                         place - page_index(p.pages, place) * p.pages.size);
}

__device__ __forceinline__ uint8_t* cache_address(const Attention& p, bool values, int64_t offset) {
  return static_cast<uint8_t*>(values ? p.present.values : p.present.keys) +
         (offset * p.quantization.bits >> 3);
}

__device__ __forceinline__ float scale_of(const Attention& p, bool values, int kv_head, int column) {
  const auto [of_keys, keys_by_channel] = p.quantization.keys;
  const auto [of_values, values_by_channel] = p.quantization.values;
  const bool by_channel = values ? values_by_channel : keys_by_channel;
  return (values ? of_values : of_keys)[by_channel ? kv_head * p.head_size + column : 0];
}

// Stores a chunk of a new key or value.
template <class T>
__device__ void store_in_cache(const Attention& p, bool values, int kv_head, int64_t head_offset, int column,
                               const Vector<T>& chunk) {
  if (p.grouped.bits)
    return store_grouped(p.grouped, p.head_size, cache_address(p, values, head_offset), column, chunk);
  uint8_t* const to = cache_address(p, values, head_offset + column);
  const Quantization& rule = p.quantization;
  if (rule.type == CacheType::plain) return store_vector(reinterpret_cast<T*>(to), chunk);
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float scale = scale_of(p, values, kv_head, column + i),
                x = scale == 0 ? 0 : __fdividef(chunk.at[i], scale);
    const int half = 1 << (rule.bits - 1), rounded = max(-half, min(__float2int_rn(x), half - 1));
    const uint8_t code = rule.type == CacheType::e4m3 ? __nv_fp8_e4m3(x).__x
                         : rule.bits == 4             ? rounded + 8
                                                      : rounded;
    codes |= uint64_t{code} << i * rule.bits;
  }
  if (rule.bits == 8) *reinterpret_cast<uint64_t*>(to) = codes;
  if (rule.bits == 4) *reinterpret_cast<uint32_t*>(to) = codes;
}

// A tile of kKeys keys or values on its way to shared memory. Each of kThreads threads has the same chunk of
// every so many rows. A quantized chunk lands at the start of its place, where that thread widens it.
template <class T, int kDim, int kKeys, int kThreads>
class TileCopy {
 public:
  // Rows from `end` on, unmapped ones and columns past the head are zero, before they are widened.
  template <class Tile>
  __device__ static void start(const Attention& p, const Sequence& sequence, int kv_head, bool values,
                               int first, int end, Tile tile) {
    if (p.grouped.bits) return start_grouped(p, sequence, kv_head, values, first, end, tile);
    if (p.pages.mapped && first % kRun == 0)
      return start_runs(p, sequence, kv_head, values, first, end, tile);
    const int left = column() < p.size_of_head(values) ? end - first - row() : 0;
    // The lanes of a row each find one of the rows that they share.
    const int sought = first + row() + (p.pages.table ? threadIdx.x % kRows * kStep : 0);
    const int64_t found =
        cache_offset(p, sequence, kv_head, p.pages.table ? min(sought, end - 1) : sought, values);
    const auto copy = [&]<int kBytes>() {
      const uint8_t* from = cache_address(p, values, 0) + column() / kChunk * kBytes;
      if (p.pages.table) {
#pragma unroll
        for (int i = 0; i < kKeys; i += kStep) {
          const int64_t offset = __shfl_sync(kAllLanes, found, i / kStep, kRows);
          copy_chunk<kBytes>(tile.at(row() + i, column()), from + (offset >> 3) * kBytes,
                             i < left && offset >= 0);
        }
        return;
      }
      from += (found >> 3) * kBytes;
      const int64_t step = kStep * kBytes * (p.cache_strides(values).token >> 3);
#pragma unroll
      for (int i = 0; i < kKeys; i += kStep, from += step)
        copy_chunk<kBytes>(tile.at(row() + i, column()), from, i < left);
    };
    p.quantization.bits == 16  ? copy.template operator()<16>()
    : p.quantization.bits == 8 ? copy.template operator()<8>()
                               : copy.template operator()<4>();
  }

  // Once this thread's copies are done. Codes become exact values of T, without their scales.
  template <class Tile>
  __device__ static void widen(const Attention& p, Tile tile) {
    const auto each_chunk = [&](auto convert) {
      uint2 codes[kKeys / kStep];
#pragma unroll
      for (int i = 0; i < kKeys; i += kStep)
        codes[i / kStep] = *reinterpret_cast<uint2*>(tile.at(row() + i, column()));
#pragma unroll
      for (int i = 0; i < kKeys; i += kStep)
        *reinterpret_cast<uint4*>(tile.at(row() + i, column())) = convert(codes[i / kStep]);
    };
    if (p.grouped.bits) {
#pragma unroll 2
      for (int i = 0; i < kKeys; i += kStep) {
        uint4& chunk = *reinterpret_cast<uint4*>(tile.at(row() + i, column()));
        chunk = widen_grouped<T>(p.grouped, chunk);
      }
    }
    if (p.quantization.type == CacheType::plain) return;
    if (p.quantization.type == CacheType::int8) {
      each_chunk([](uint2 codes) { return from_bytes(codes.x ^ 0x80808080, codes.y ^ 0x80808080, 128); });
    } else if (p.quantization.type == CacheType::int4) {
      each_chunk([](uint2 codes) {
        const uint32_t even = codes.x & 0x0f0f0f0f, odd = codes.x >> 4 & 0x0f0f0f0f;
        return from_bytes(__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362), 8);
      });
    } else {
      each_chunk([](uint2 codes) {
        return uint4{from_e4m3(codes.x), from_e4m3(codes.x >> 16), from_e4m3(codes.y),
                     from_e4m3(codes.y >> 16)};
      });
    }
  }

  static constexpr int kChunks = kDim / kChunk, kStep = kThreads / kChunks, kRows = kKeys / kStep;
  static_assert(kKeys % kStep == 0);

  __device__ static int row() { return threadIdx.x / kChunks; }
  __device__ static int column() { return threadIdx.x % kChunks * kChunk; }

  template <int kBytes>
  __device__ static void copy_chunk(void* to, const void* from, bool exists) {
    if constexpr (kBytes == 16) return copy_async(to, from, exists ? 16 : 0);
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
                 "n"(kBytes), "r"(exists ? kBytes : 0)
                 : "memory");
  }

 private:
  static constexpr int kRun = std::min(kKeys, kPageTokens);

  // For a plain cache, and a tile that is made of runs of rows which each lie in one page.
  template <class Tile>
  __device__ static void start_runs(const Attention& p, const Sequence& sequence, int kv_head, bool values,
                                    int first, int end, Tile tile) {
    const int32_t* const table = p.pages.table + int64_t{sequence.entry} * p.pages.per_entry;
    int pages[kKeys / kRun];
#pragma unroll
    for (int run = 0; run < kKeys; run += kRun)
      pages[run / kRun] = table[unsigned(min(first + run, end - 1)) / kPageTokens];
#pragma unroll
    for (int run = 0; run < kKeys; run += kRun) {
      const int64_t offset =
          offset_in_pages(p, pages[run / kRun], kv_head, unsigned(first + run) % kPageTokens + row());
      const int left = column() < p.head_size && offset >= 0 ? end - first - run - row() : 0;
      const T* from = static_cast<const T*>(values ? p.present.values : p.present.keys) + offset + column();
#pragma unroll
      for (int i = 0; i < kRun; i += kStep, from += kStep * p.present.strides.token)
        copy_chunk<16>(tile.at(run + row() + i, column()), from, i < left);
    }
  }

  // Each chunk's pair lands behind its codes.
  template <class Tile>
  __device__ static void start_grouped(const Attention& p, const Sequence& sequence, int kv_head, bool values,
                                       int first, int end, Tile tile) {
    const int32_t* const table = p.pages.table + int64_t{sequence.entry} * p.pages.per_entry;
    const int codes = p.grouped.code_offset(column()), pair = p.grouped.pair_offset(p.head_size, column());
    int index = -1, page = 0;
#pragma unroll 1
    for (int i = row(); i < kKeys; i += kStep) {
      const unsigned key = min(first + i, end - 1);
      if (key / kPageTokens != index) page = table[index = key / kPageTokens];
      const int64_t offset = offset_in_pages(p, page, kv_head, key % kPageTokens);
      const bool exists = first + i < end && column() < p.head_size && offset >= 0;
      const uint8_t* const from = cache_address(p, values, exists ? offset : 0);
      auto* const to = reinterpret_cast<uint8_t*>(tile.at(i, column()));
      p.grouped.bits == 8 ? copy_chunk<8>(to, from + codes, exists) : copy_chunk<4>(to, from + codes, exists);
      copy_chunk<4>(to + 8, from + pair, exists);
    }
  }

  // Eight bytes less `zero`. Each is put in the mantissa of a number that has no fraction.
  __device__ static uint4 from_bytes(uint32_t low, uint32_t high, float zero) {
    const auto pair = [&](uint32_t word, int first) -> uint32_t {
      if constexpr (std::is_same_v<T, __half>) {
        const uint32_t both = __byte_perm(word, 0x64, 0x4140 + first * 0x101);
        const __half2 exact = __hsub2(reinterpret_cast<const __half2&>(both), __float2half2_rn(1024 + zero));
        return reinterpret_cast<const uint32_t&>(exact);
      } else {
        const auto one = [&](int byte) {
          return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - (0x1p23f + zero);
        };
        return pack<T>(one(first), one(first + 1));
      }
    };
    return {pair(low, 0), pair(low, 2), pair(high, 0), pair(high, 2)};
  }

  __device__ static uint32_t from_e4m3(uint16_t two) {
    const float2 values = __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3)));
    return pack<T>(values.x, values.y);
  }
};

}  // namespace spillway::cuda
