// What the calls into cuBLASLt and cuDNN share: opening a library, and choosing and keeping its plans.
#pragma once

#include <map>
#include <vector>

#include "base/os.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

// Throws Unsupported, with the line to install, if the loader does not find it.
void* open_nvidia_library(const char* name);

// Converts to a pointer to any function.
struct Symbol {
  void* library;
  const char* name;

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(os::find_symbol(library, name));
  }
};

struct Buffers {
  const void *a, *b, *bias;
  void* output;
  int64_t output_bytes;
};

// One way to compute one problem, on any buffers of the same alignment.
struct Plan {
  int64_t workspace_bytes;
  std::function<void(const Buffers&, void* workspace, Stream)> launch;
};

// The largest power of two up to 16 that divides all of them.
template <class... Bytes>
int alignment_of(const void* data, Bytes... strides) {
  const uintptr_t bits = (reinterpret_cast<uintptr_t>(data) | ... | static_cast<uintptr_t>(strides)) | 16;
  return static_cast<int>(bits & -bits);
}

// Keeps the most recently used plans, and those that a CUDA graph may still launch.
class PlanCache {
 public:
  static constexpr size_t kCapacity = 256;

  using Key = std::vector<int64_t>;

  // For a new key, `propose` gives at least one plan. Several are timed, and the fastest is kept.
  void run(const Key& key, const std::function<std::vector<Plan>()>& propose, const Buffers& buffers,
           const Scratch& scratch, Stream stream);

 private:
  struct Entry {
    Plan plan;
    uint64_t last_use;  // the largest value once it is captured
  };

  std::map<Key, Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace spillway::cuda
