// Hopper's Tensor Core instructions, which four warps start together and which read shared memory themselves.
#pragma once

#include "cuda/runtime/mma.cuh"

namespace spillway::cuda {

// An operand has rows of 64 elements, whose chunks of 16 bytes are shuffled by the row's number.
inline constexpr int kSwizzledRowBytes = 128, kSwizzleAlignment = 8 * kSwizzledRowBytes;

__device__ __forceinline__ int swizzled(unsigned row, unsigned chunk) {
  return row * kSwizzledRowBytes + (chunk ^ row % 8) * 16;
}

// Comes between a thread's writes to an operand and the barrier before its use.
__device__ __forceinline__ void show_to_warpgroup_mma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void begin_warpgroup_batch() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void end_warpgroup_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

#define SPILLWAY_4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SPILLWAY_16(i) SPILLWAY_4(i), SPILLWAY_4(i + 1), SPILLWAY_4(i + 2), SPILLWAY_4(i + 3)
#define SPILLWAY_SUMS_32 SPILLWAY_16(0)
#define SPILLWAY_SUMS_64 SPILLWAY_SUMS_32, SPILLWAY_16(4)
#define SPILLWAY_SUMS_96 SPILLWAY_SUMS_64, SPILLWAY_16(8)
#define SPILLWAY_SUMS_128 SPILLWAY_SUMS_96, SPILLWAY_16(12)
#define SPILLWAY_SUMS_256 \
  SPILLWAY_SUMS_128, SPILLWAY_16(16), SPILLWAY_16(20), SPILLWAY_16(24), SPILLWAY_16(28)
#define SPILLWAY_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SPILLWAY_NAMES_64 \
  SPILLWAY_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPILLWAY_NAMES_96 \
  SPILLWAY_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SPILLWAY_NAMES_128 \
  SPILLWAY_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPILLWAY_NAMES_256                                                                       \
  SPILLWAY_NAMES_128                                                                             \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// The upper word of a descriptor says that the operand is swizzled, and that 8 rows take 1024 bytes.
#define SPILLWAY_WGMMA(width, type, first, second)                                             \
  asm volatile("{ .reg .b64 a, b; mov.b64 a, {%" #first ", 0x40000040}; mov.b64 b, {%" #second \
               ", 0x40000040}; "                                                               \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type             \
               " {" SPILLWAY_NAMES_##width "}, a, b, 1, 1, 1, 0, 0; }"                         \
               : SPILLWAY_SUMS_##width                                                         \
               : "r"(a + 2 * k), "r"(b + 2 * k))
#define SPILLWAY_WIDTH(width, first, second)                                                          \
  if constexpr (n == width && std::is_same_v<T, __half>) SPILLWAY_WGMMA(width, "f16", first, second); \
  if constexpr (n == width && !std::is_same_v<T, __half>) SPILLWAY_WGMMA(width, "bf16", first, second)

// Starts a batch: c[64, n] += a[64, 64] * b[n, 64]^T. A warp has 16 rows of `c`, as n / 8 results of `mma`.
// The operands' addresses are in chunks.
template <class T, int n>
__device__ __forceinline__ void warpgroup_mma(float (*c)[4], uint32_t a, uint32_t b) {
  begin_warpgroup_batch();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    SPILLWAY_WIDTH(32, 16, 17);
    SPILLWAY_WIDTH(64, 32, 33);
    SPILLWAY_WIDTH(96, 48, 49);
    SPILLWAY_WIDTH(128, 64, 65);
    SPILLWAY_WIDTH(256, 128, 129);
  }
  end_warpgroup_batch();
}

// c[64, n] += a[64, 16] * b[16, n], with `a` in registers as for `mma`, and `b` as 16 rows of operands that
// lie kSlabBytes apart.
template <class T, int n, int kSlabBytes>
__device__ __forceinline__ void warpgroup_mma_by_rows(float (*c)[4], const uint32_t (&a)[4], uint32_t b) {
#define SPILLWAY_WGMMA_BY_ROWS(width, type, operands, last)                                                 \
  asm volatile("{ .reg .b64 b; mov.b64 b, {" last ", 0x40000040}; wgmma.mma_async.sync.aligned.m64n" #width \
               "k16.f32." type "." type " {" SPILLWAY_NAMES_##width "}, {" operands "}, b, 1, 1, 1, 1; }"   \
               : SPILLWAY_SUMS_##width                                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b + (kSlabBytes / 16 << 16)))
#define SPILLWAY_WIDTH_BY_ROWS(width, operands, last)     \
  if constexpr (n == width && std::is_same_v<T, __half>)  \
    SPILLWAY_WGMMA_BY_ROWS(width, "f16", operands, last); \
  if constexpr (n == width && !std::is_same_v<T, __half>) \
  SPILLWAY_WGMMA_BY_ROWS(width, "bf16", operands, last)
  SPILLWAY_WIDTH_BY_ROWS(64, "%32, %33, %34, %35", "%36");
  SPILLWAY_WIDTH_BY_ROWS(128, "%64, %65, %66, %67", "%68");
  SPILLWAY_WIDTH_BY_ROWS(256, "%128, %129, %130, %131", "%132");
}

// Keeps the compiler from moving uses of `c` across the waits and batches around this.
template <int kEighths>
__device__ __forceinline__ void pin(float (&c)[kEighths][4]) {
#pragma unroll
  for (int i = 0; i < kEighths; ++i) asm volatile("" : SPILLWAY_4(i));
}

// Waits until at most `kPending` batches are unfinished.
template <int kPending>
__device__ __forceinline__ void await_warpgroup_mma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Waits for all, after which `c` may be read.
template <int kEighths>
__device__ __forceinline__ void finish_warpgroup_mma(float (&c)[kEighths][4]) {
  await_warpgroup_mma<0>();
  pin(c);
}

}  // namespace spillway::cuda
