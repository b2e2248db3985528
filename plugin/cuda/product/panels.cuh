// Panels of weight rows in shared memory, where lanes can pick at unaligned blocks cheaply.
#pragma once

#include "cuda/product/tile.cuh"

namespace spillway::cuda {

// A panel keeps its offset within a chunk of 16 bytes, the skew.
template <class F>
struct Panels {
  static constexpr int kBytes = PanelSize::of<F>().bytes, kAlignment = PanelSize::of<F>().alignment;

  static constexpr int chunks(int panels) { return PanelSize::of<F>().chunks(panels); }
  static constexpr int pitch(int panels) { return PanelSize::of<F>().pitch(panels); }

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
