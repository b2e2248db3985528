#include "cpu/isa.h"

#include <strings.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <cstdlib>

#include "base/error.h"
#include "base/os.h"
#include "cpu/kernels.h"

namespace spillway::cpu {
namespace {

#ifdef __x86_64__
// The compiler's probe also asks whether the operating system saves the wider registers.
bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

bool has_amx() {
  constexpr unsigned kTilesAndBf16 = 1 << 24 | 1 << 22;
  unsigned eax, ebx, ecx, edx;
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTilesAndBf16) == kTilesAndBf16 &&
         os::request_amx();
}
#endif

struct Candidate {
  Kernels kernels;
  bool (*available)();
};

Kernels choose() {
  // Widest first.
  const Candidate candidates[] = {
#ifdef __x86_64__
      {amx_kernels(), has_amx},
      {kAvx512Kernels, has_avx512},
      {kAvx2Kernels, has_avx2},
#elif defined(__aarch64__)
      {i8mm_kernels(), [] { return os::arm_features().dot_product && os::arm_features().int8_matrices; }},
      {dotprod_kernels(), [] { return os::arm_features().dot_product; }},
      {kNeonKernels, [] { return true; }},
#endif
      {kScalarKernels, [] { return true; }},
  };
  const char* variable = std::getenv("SPILLWAY_CPU_ISA");
  const char* forced = variable && *variable ? variable : nullptr;
  for (const auto& [set, available] : candidates) {
    if ((!forced || strcasecmp(forced, set.name) == 0) && available()) return set;
  }
  std::string usable;
  for (const auto& [set, available] : candidates) {
    if (available()) usable += concat(usable.empty() ? "" : ", ", set.name);
  }
  fail("SPILLWAY_CPU_ISA is '", forced, "', but the instruction sets available on this machine are ", usable);
}

}  // namespace

const Kernels& kernels() {
  static const Kernels chosen = choose();
  return chosen;
}

const char* isa_name() { return kernels().name; }

}  // namespace spillway::cpu
