#include "experts/policy/environment.h"

#include <algorithm>

#include "base/error.h"
#include "base/os.h"

namespace spillway {
namespace {

const std::map<std::string_view, const char*> kCounterparts = {
    {"ORT_CUDA_GEMM_TACTIC_CACHE_DIR", "ep.cuda.gemm_tactic_cache_dir"},
    {"ORT_CUDA_GEMM_TACTIC_CACHE_PREFIX", "ep.cuda.gemm_tactic_cache_prefix"},
    {"ORT_CUDA_GEMM_TACTIC_CACHE_TO_MODEL", "ep.cuda.gemm_tactic_cache_to_model"},
    {"ORT_CUDA_GEMM_TACTIC_CACHE_MODE", "ep.cuda.gemm_tactic_cache_mode"},
    {"ORT_CUDA_GEMM_AUTO_TUNE", "ep.cuda.enable_gemm_auto_tune"},
    {"ORT_FORCE_DETERMINISTIC_MOE", "ep.spillway.deterministic"},
};

// The variables that choose among that provider's kernels each have one of these in their names.
constexpr const char* kKernelWords[] = {"MOE", "MATMUL", "GEMM",      "GEMV", "FPA_INTB",
                                        "FP4", "FP8",    "ATTENTION", "XQA"};

}  // namespace

void add_environment(std::map<std::string, std::string>& entries, const Log& log) {
  for (const auto& [name, value] : os::environment("ORT_")) {
    if (value.empty()) continue;
    if (const auto found = kCounterparts.find(name); found != kCounterparts.end()) {
      const bool taken = entries.try_emplace(found->second, value).second;
      log(Severity::info, concat(name, taken ? " sets " : " yields to ", found->second));
    } else if (std::ranges::any_of(kKernelWords, [&](auto word) { return name.find(word) != name.npos; })) {
      log(Severity::warning, concat("the variable ", name, " has no effect in Spillway"));
    }
  }
}

}  // namespace spillway
