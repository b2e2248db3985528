// How a dense product is launched on the GPU.
#pragma once

#include <array>
#include <bit>

namespace spillway {

struct Tactic {
  enum class Kernel { automatic, few_rows, many_rows };

  Kernel kernel = Kernel::automatic;
  int warps = 0, stages = 0;  // of the kernel for few rows; 0 lets it choose

  bool operator==(const Tactic&) const = default;
};

inline constexpr int kMostWarps = 16, kMostStages = 4;

// Entry i serves up to 2^i rows. Past the last, there is one choice.
using Tactics = std::array<Tactic, 9>;

inline Tactic tactic_for(const Tactics& tactics, int rows) {
  const unsigned index = std::bit_width(unsigned(rows - 1));
  return index < tactics.size() ? tactics[index] : Tactic{};
}

}  // namespace spillway
