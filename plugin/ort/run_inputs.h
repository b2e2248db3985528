// The small inputs of the Python package's next run. Sent on the session's own stream, they need no wait.
#pragma once

#include "cuda/runtime/runtime.h"

namespace spillway::ort {

// Before a run or a replay: sends what this thread has left with `spillway_private_write_before_run`.
void send_run_inputs(cuda::Stream stream);

}  // namespace spillway::ort
