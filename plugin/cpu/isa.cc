#include "cpu/isa.h"

#include <strings.h>

#include <cstdlib>

#include "base/error.h"
#include "cpu/kernels.h"

namespace spillway::cpu {
namespace {

struct Candidate {
  const Kernels& kernels;
  bool available;
};

const Kernels& choose() {
#ifdef __x86_64__
  // The compiler's probe also asks whether the operating system saves the wider registers.
  __builtin_cpu_init();
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
#endif
  // Widest first.
  const Candidate candidates[] = {
#ifdef __x86_64__
      {kAvx512Kernels, avx512},
      {kAvx2Kernels, avx2},
#endif
      {kScalarKernels, true},
  };
  const char* variable = std::getenv("SPILLWAY_CPU_ISA");
  const char* forced = variable && *variable ? variable : nullptr;
  std::string usable;
  for (const auto& [set, available] : candidates) {
    if (!available) continue;
    if (!forced || strcasecmp(forced, set.name) == 0) return set;
    usable += concat(usable.empty() ? "" : ", ", set.name);
  }
  fail("SPILLWAY_CPU_ISA is '", forced, "', but the instruction sets available on this machine are ", usable);
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

const char* isa_name() { return kernels().name; }

}  // namespace spillway::cpu
