// Divides one allocation among arrays.
#pragma once

#include "base/common.h"

namespace spillway::cuda {

// With a null start it only measures.
class Workspace {
 public:
  explicit Workspace(void* start) : start_(reinterpret_cast<uintptr_t>(start)) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = start_ + bytes_;
    bytes_ += round_up(count * int64_t{sizeof(T)}, 256);
    return reinterpret_cast<T*>(address);
  }

  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  int64_t bytes_ = 0;
};

}  // namespace spillway::cuda
