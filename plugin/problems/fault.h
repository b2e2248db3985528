// Problems are what the kernels of both devices take. Those of the GPU report bad data in a Fault.
#pragma once

namespace spillway::problems {}

namespace spillway::cpu {
using namespace problems;
}

namespace spillway::cuda {
using namespace problems;
struct Fault;
}  // namespace spillway::cuda
