// Adds the GPU's time to the runtime's profiles.
#pragma once

#include "cuda/runtime/runtime.h"
#include "ort/api.h"

namespace spillway::ort {

// `provider` only tells sessions apart.
OrtEpProfilerImpl* create_profiler(const Api& api, const OrtEp* provider, int ordinal);

// Calls `work`. If this thread is in a profiled run of the provider, what it queues on the stream becomes an
// event of that profile. Nothing is timed while the stream is captured.
void profile(const OrtEp* provider, const std::string& name, cuda::Stream stream,
             const std::function<void()>& work);

}  // namespace spillway::ort
