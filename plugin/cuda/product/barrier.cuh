// From sm_90 on: barriers in shared memory at which threads arrive without waiting, and bulk copies.
#pragma once

#include "cuda/launch.cuh"

namespace spillway::cuda {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasBulkCopies = true;
#else
inline constexpr bool kHasBulkCopies = false;
#endif

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A turn ends once `arrivals` threads have arrived and their copies are done. Then the next begins.
struct Barrier {
  uint64_t state;

  __device__ void prepare(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // shows it to the bulk copies
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Both addresses and `bytes` are multiples of 16.
  __device__ void arrive_with_copy(void* shared, const void* global, int bytes) {
    const uint32_t barrier = shared_address(this), to = shared_address(shared);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    if (bytes == 0) return;
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(to), "l"(global), "r"(bytes), "r"(barrier)
                 : "memory");
  }

  __device__ void wait(int turn) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 :
                 : "r"(shared_address(this)), "r"(turn & 1)
                 : "memory");
  }
};

}  // namespace spillway::cuda
