// Which kernel runs a product, and in what shape. These are plain functions of the problem and the card.
#pragma once

#include <numeric>
#include <optional>

#include "cuda/product/product.h"

namespace spillway::cuda {

// A warp multiplies a tile of 16 weight rows, by panels of columns. A panel is a whole number of any format's
// blocks.
inline constexpr int kWarpRows = 16, kPanelGroups = 8, kPanel = kPanelGroups * kGroup;
inline constexpr int kTileWarps = 8;  // of a block, in the kernels for many rows

// A pair puts 8 rows of gate in the warp's upper half and the same 8 of up in its lower half.
SPILLWAY_SHARED int outputs_per_warp(const Product& p) {
  return p.epilogue == Product::Epilogue::pair ? kWarpRows / 2 : kWarpRows;
}

SPILLWAY_SHARED int panel_count(const Product& p) { return ceil_div(unsigned(p.bank.columns), kPanel); }

// Panels of one row are copied to shared memory by aligned chunks of 16 bytes.
struct PanelSize {
  int bytes, alignment;

  template <class F>
  static constexpr PanelSize of() {
    return {kPanel / F::kElements * F::kBytes, std::gcd(F::kCodeBits ? F::kBytes : kGroup * F::kBytes, 16)};
  }
  constexpr int chunks(int panels) const { return ceil_div(panels * bytes + 16 - alignment, 16); }
  // An odd number of chunks spreads the rows over the banks.
  constexpr int pitch(int panels) const { return (chunks(panels) | 1) * 16; }
};

// Of a panel of one route's activations. The padding puts the two routes of a pair in different banks.
constexpr int input_pitch(int element_bytes) { return kPanel * element_bytes + 32; }

// Of zeros in shared memory, for the lanes that feed no column.
inline constexpr int kZeroBytes = 512;

// For few_rows.cuh. Shared memory holds a board, the ring, and each warp's sum for each output. A stage of
// the ring holds a round's span of each weight row, and then for each warp a panel of each route.
struct Ring {
  static constexpr int kBoardBytes = 1280;

  int warps;  // this alone sets the order of the sums
  int panels, rounds, stages;
  int weight_pitch, warp_input_bytes, stage_bytes;
  int sum_pitch, sum_count;
};

// For shared_inputs.cuh. Shared memory holds zeros, the inputs by panel and then route, and each warp's ring
// and sums.
struct Crew {
  static constexpr int kStages = 2;
  static constexpr int warp_bytes(PanelSize panel, int routes) {
    return kWarpRows * (kStages * panel.pitch(1) + routes * sizeof(float));
  }

  int warps, turns;         // a warp takes one tile a turn
  int panels, input_bytes;  // of one panel of all routes
};

struct ProductPlan {
  enum class Kernel { few_rows, shared_inputs, warpgroups, many_rows };

  Kernel kernel;
  int routes;                   // the most that this instance of the kernel takes
  int row_tiles, route_tiles;   // the grid's x and y
  int splits = 1;               // and its z: the blocks of a cluster, which divide the columns
  int warps, shared_bytes = 0;  // the kernels for many rows know their own shared memory
  Ring ring;
  Crew crew;
};

// For a dense product: whether its rows had better go by eights.
bool suits_few_rows(const Product& product, const Properties& gpu);

ProductPlan plan_product(const Product& product, const Properties& gpu);

// For two dense products of one input row, whose blocks share a launch. None where they cannot.
std::optional<std::pair<ProductPlan, ProductPlan>> plan_together(Product first, Product second,
                                                                 const Properties& gpu);

// Launches nothing, and says so, if there is no kernel for these two.
bool multiply_together(const Product& fine, const Product& coarse, Stream stream);

// Defined in one unit a format.
template <class F>
void multiply_format(const Product& product, const ProductPlan& plan, Stream stream);

}  // namespace spillway::cuda
