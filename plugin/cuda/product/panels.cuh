// Panels of weight rows in shared memory, where lanes can pick at unaligned blocks cheaply.
#pragma once

#include <numeric>

#include "cuda/product/tile.cuh"

namespace spillway::cuda {

// A panel is a whole number of any format's blocks.
inline constexpr int kPanelGroups = 8, kPanel = kPanelGroups * kGroup;

SPILLWAY_SHARED int panel_count(const Product& p) { return ceil_div(unsigned(p.bank.columns), kPanel); }

// Panels are copied by aligned chunks of 16 bytes, and keep their offset within one, the skew.
template <class F>
struct Panels {
  static constexpr int kAlignment = std::gcd(F::kCodeBits ? F::kBytes : kGroup * F::kBytes, 16);
  static constexpr int kBytes = kPanel / F::kElements * F::kBytes;  // of one row

  static constexpr int chunks(int panels) { return ceil_div(panels * kBytes + 16 - kAlignment, 16); }
  // An odd number of chunks spreads the rows over the banks.
  static constexpr int pitch(int panels) { return (chunks(panels) | 1) * 16; }

  __device__ static int row_bytes(const Product& p) {
    return unsigned(p.bank.columns) / F::kElements * F::kBytes;
  }

  // Of a panel, given the low bits of its row's address.
  __device__ static int skew(unsigned row, int panel) {
    return kAlignment == 16 ? 0 : (kBytes % 16 == 0 ? row : row + panel * kBytes) % 16;
  }

  __device__ static bool is_ragged(const Product& p, int panel) {
    return F::kElements < kPanel && (panel + 1) * kPanel > p.bank.columns;
  }

  // Zeroes what follows the end of a row within a ragged panel, which starts at `staged`. `parts` threads of
  // a warp share the row, and all of the warp calls this.
  __device__ static void clear_tail(const Product& p, int panel, uint8_t* staged, int part, int parts) {
    constexpr int kWidth = std::min(kAlignment, 4);
    using Word =
        std::conditional_t<kWidth == 4, uint32_t, std::conditional_t<kWidth == 2, uint16_t, uint8_t>>;
#pragma unroll 1
    for (int at = row_bytes(p) - panel * kBytes + part * kWidth; at < kBytes; at += parts * kWidth)
      *reinterpret_cast<Word*>(staged + at) = 0;
    __syncwarp();
  }
};

__device__ __forceinline__ unsigned low_bits(const void* pointer) {
  return static_cast<unsigned>(reinterpret_cast<uintptr_t>(pointer));
}

}  // namespace spillway::cuda
