// The records that a run's expert layers leave in pinned memory: one for each execution, in order.
#pragma once

#include <vector>

#include "cuda/experts/journal.h"
#include "cuda/runtime/runtime.h"

namespace spillway::offload {

// Every run starts at the first record. A captured graph keeps the addresses of its own, so none is freed.
class Journal {
 public:
  // Where the next execution that is launched shall write.
  cuda::Record* next_record();
  // Whether so many have been given out that they should be read before the next. A loop has no bound.
  bool is_long() const { return given_ >= kLong; }

  // With the stream idle: the records written since the last call. They last until the next launch.
  std::vector<const cuda::Record*> take();

 private:
  static constexpr size_t kPageRecords = 256, kLong = 1024;

  cuda::Record* at(size_t index) const;

  std::vector<cuda::Owned<uint8_t>> pages_;
  size_t given_ = 0;
  uint64_t last_sequence_ = 0;
};

}  // namespace spillway::offload
