// Barriers in shared memory that count finished copies, and from sm_90 on, bulk copies.
#pragma once

#include "cuda/runtime/mma.cuh"

namespace spillway::cuda {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasBulkCopies = true;
#define SPILLWAY_WAIT "mbarrier.try_wait"
#else
inline constexpr bool kHasBulkCopies = false;
#define SPILLWAY_WAIT "mbarrier.test_wait"
#endif

// A turn ends once there have been `arrivals` and their copies are done. Then the next begins.
struct Barrier {
  uint64_t state;

  __device__ void prepare(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    if constexpr (kHasBulkCopies) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // Arrives when every `copy_async` that this thread has started is done.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Both addresses and `bytes` are multiples of 16. On sm_120, `shared::cluster` would be a system call.
  // The bytes are read once a token, so L2 drops them first, and keeps the activations and the kernels' code.
  __device__ void arrive_with_copy(void* shared, const void* global, int bytes) {
    const uint32_t barrier = shared_address(this), to = shared_address(shared);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
        "%4;"
        :
        : "r"(to), "l"(global), "r"(bytes), "r"(barrier), "l"(policy)
        : "memory");
  }

  __device__ void wait(int turn) {
    asm volatile("{ .reg .pred p; again: " SPILLWAY_WAIT ".parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 :
                 : "r"(shared_address(this)), "r"(turn & 1)
                 : "memory");
  }
};

#undef SPILLWAY_WAIT

}  // namespace spillway::cuda
