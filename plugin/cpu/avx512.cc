#define SPILLWAY_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"

#include "cpu/vector/avx512.h"

#include "cpu/vector/table.h"

constinit const spillway::cpu::Kernels spillway::cpu::kAvx512Kernels = vector_kernels("avx512");

SPILLWAY_END_TARGET
