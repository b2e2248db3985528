#pragma once

namespace spillway::cpu {

// The instruction set of the kernels in use. Throws if SPILLWAY_CPU_ISA names one that cannot be used.
const char* isa_name();

}  // namespace spillway::cpu
