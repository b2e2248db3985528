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
  // Widest first.
  const Candidate candidates[] = {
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
