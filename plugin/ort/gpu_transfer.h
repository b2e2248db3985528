// The objects through which the runtime allocates, copies and orders work on a GPU.
#pragma once

#include "base/arena.h"
#include "cuda/runtime/runtime.h"
#include "ops/operator.h"
#include "ort/api.h"

namespace spillway::ort {

inline constexpr uint32_t kNvidia = 0x10DE;  // PCI vendor

// The CUDA ordinal that a kind of memory belongs to.
int ordinal_of(const Api& api, const OrtMemoryDevice* memory);

// Serves `device_memory`, or pinned memory if that is what `info` describes. `info` must outlive the result.
OrtAllocator* create_allocator(const Api& api, const OrtMemoryInfo* info,
                               std::shared_ptr<Memory> device_memory, Log log_failure = nullptr);
void release_allocator(OrtAllocator* allocator) noexcept;

OrtDataTransferImpl* create_transfer(const Api& api);
// Copies from pinned memory are left running on a stream that is not a session's, since its owner waits for
// them.
OrtSyncStreamImpl* wrap_stream(const Api& api, int ordinal, std::shared_ptr<CUstream_st> stream,
                               bool of_session);

// The nodes that the runtime inserts between providers.
void add_host_copies(std::vector<ops::Operator>& list);

// Whether the runtime has asked this thread for a copy that failed, since the last call.
bool take_copy_failure();

}  // namespace spillway::ort
