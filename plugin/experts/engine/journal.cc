#include "experts/engine/journal.h"

#include <memory>

namespace spillway::offload {

cuda::Record* Journal::at(size_t index) const {
  return reinterpret_cast<cuda::Record*>(pages_[index / kPageRecords].get()) + index % kPageRecords;
}

cuda::Record* Journal::next_record() {
  if (given_ == pages_.size() * kPageRecords) {
    pages_.push_back(cuda::allocate_pinned(kPageRecords * sizeof(cuda::Record), "the expert journal"));
    std::uninitialized_value_construct_n(at(given_), kPageRecords);
  }
  return at(given_++);
}

// A replay asks for no record, so the sequence numbers tell how many are new.
std::vector<const cuda::Record*> Journal::take() {
  std::vector<const cuda::Record*> records;
  for (size_t index = 0; index < pages_.size() * kPageRecords && at(index)->sequence > last_sequence_;
       ++index) {
    last_sequence_ = at(index)->sequence;
    records.push_back(at(index));
  }
  given_ = 0;
  return records;
}

}  // namespace spillway::offload
