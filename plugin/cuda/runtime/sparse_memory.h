// Device addresses that stay fixed, as a captured graph needs, while the memory behind them comes and goes.
#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "base/budget.h"
#include "cuda/runtime/runtime.h"

namespace spillway::cuda {

class SparseMemory {
 public:
  struct Range {
    int64_t begin, end;
  };

  // It starts with no memory. Unless it is `elastic`, on a card that maps pages, it has all from the start.
  SparseMemory(std::shared_ptr<Budget> budget, int64_t bytes, std::string purpose, bool elastic);

  uint8_t* data() const { return addresses_.get(); }
  int64_t piece_bytes() const { return piece_bytes_; }  // memory goes back in pieces of up to this size

  // Gives memory to these ascending ranges, which keep what they held, and takes it from all else. No work
  // may be using what is taken. If memory runs out, this throws, and what the ranges held is unharmed.
  void hold(std::span<const Range> ranges);
  void hold(int64_t bytes) { hold(std::array{Range{0, bytes}}); }

 private:
  struct Piece {
    int64_t end;
    Owned<uint8_t> memory;
  };

  std::vector<Range> gaps_in(std::span<const Range> ranges) const;

  const std::shared_ptr<Budget> budget_;
  const std::string purpose_;
  int64_t page_bytes_ = 0, piece_bytes_ = 0;  // both 0 unless it is elastic
  Owned<uint8_t> addresses_;
  std::map<int64_t, Piece> pieces_;  // by their beginnings
};

}  // namespace spillway::cuda
