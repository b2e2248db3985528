#include "cuda/product/plan.h"

#include <algorithm>
#include <optional>

namespace spillway::cuda {
namespace {

using Kernel = ProductPlan::Kernel;

constexpr int kReservedBytes = 1024;  // of shared memory, that CUDA takes for each block

PanelSize panel_size(const Product& p) {
  return visit(p.bank.format, []<class F>(F) { return PanelSize::of<F>(); });
}

int weight_tiles(const Product& p, int warps = 1) {
  return ceil_div(p.bank.rows, warps * outputs_per_warp(p));
}

// The tiles of weights that a launch for few rows usually has to multiply.
int64_t usual_tiles(const Product& p) { return int64_t{weight_tiles(p)} * p.usual_route_tiles(kFewRows); }

// How many routes' inputs the sums read where a task has up to `routes`: they go by twos, and then by fours.
int routes_read(int routes) { return routes <= 4 ? round_up(routes, 2) : kFewRows; }

bool has_one_route(const Product& p) { return p.rows == 1 && is_half(p.type); }

// Without its number of stages.
Ring ring_of(const Product& p, int warps) {
  const int places = has_one_route(p) ? 1 : routes_read(p.rows);
  Ring ring{.warps = warps,
            .panels = panel_count(p),
            .rounds = ceil_div(panel_count(p), warps),
            .weight_pitch = panel_size(p).pitch(warps),
            .warp_input_bytes = places * input_pitch(size_of(p.type)),
            .sum_pitch = round_up(warps, 4)};
  ring.stage_bytes = round_up(kWarpRows * ring.weight_pitch + warps * ring.warp_input_bytes, 128);
  ring.sum_count = places * kWarpRows * ring.sum_pitch;
  return ring;
}

int shared_bytes(const Ring& ring, int stages) {
  return Ring::kBoardBytes + stages * ring.stage_bytes + ring.sum_count * sizeof(float);
}

int stages_within(int bytes, const Ring& ring) { return (bytes - shared_bytes(ring, 0)) / ring.stage_bytes; }

// For a launch that usually has so many blocks.
ProductPlan plan_few_rows(Product p, int64_t blocks, const Properties& gpu) {
  // With many blocks for each multiprocessor, a warp takes a long stretch, so that fewer pay for starting.
  if (p.tasks && p.rows > 1 && blocks > 16 * gpu.multiprocessors)
    p.warps = std::clamp(p.bank.columns / 1024, 1, 4);

  const int rivals = std::clamp<int64_t>(ceil_div(blocks, gpu.multiprocessors), 1, kMostWarps / 4);
  const int room = gpu.shared_bytes / (p.warps ? 1 : rivals) - kReservedBytes;
  // For one route, a launch leaves two fifths of shared memory for the next to load its weights into.
  const int64_t share = int64_t{gpu.shared_bytes} * gpu.multiprocessors * 3 / 5 / blocks;
  const int aim = p.rows > 1 ? 0 : std::min<int64_t>(room, share);
  const auto is_too_wide = [&](const Ring& ring) {
    const bool starves = aim > 0 && !p.warps && stages_within(aim, ring) < std::min(ring.rounds, 3);
    return stages_within(room, ring) < 1 || (starves && ring.warps > 4);
  };
  int warps = p.warps ? p.warps : kMostWarps / rivals;
  while (warps > 1 && is_too_wide(ring_of(p, warps))) --warps;

  // The fewest warps that need no more rounds.
  Ring ring = ring_of(p, ceil_div(panel_count(p), ring_of(p, warps).rounds));
  // Where shared memory is small, even one warp's stage can exceed a block's share. Fewer blocks then run.
  ring.stages = std::min({p.stages ? p.stages : std::max(stages_within(aim, ring), 2),
                          std::max(stages_within(room, ring), 1), ring.rounds, kMostStages});
  return {.kernel = Kernel::few_rows,
          .routes = has_one_route(p) ? 1 : kFewRows,
          .row_tiles = weight_tiles(p),
          .route_tiles = p.route_tiles(kFewRows),
          .warps = ring.warps,
          .shared_bytes = shared_bytes(ring, ring.stages),
          .ring = ring};
}

// None where `few_rows` is quicker, is asked for by a tactic, or alone has room.
std::optional<ProductPlan> plan_shared_inputs(const Product& p, const Properties& gpu) {
  constexpr int kBusyWarps = 16;  // that a multiprocessor needs
  if (!is_half(p.type) || code_bits(p.bank.format) == 0 || p.round_weights || p.warps || p.stages) return {};
  const int panels = panel_count(p);
  const int64_t waves = usual_tiles(p) / (kBusyWarps * gpu.multiprocessors);
  // Rows of one panel would leave `few_rows` with blocks of one warp.
  const bool pays = panels == 1 ? usual_tiles(p) >= 2 * gpu.multiprocessors : waves > 0 && p.rows > 1;
  if (!pays) return {};

  const int routes = p.rows <= 2 ? 2 : kFewRows;
  const int turns = std::max<int64_t>(std::min<int64_t>(8 / panels, waves), 1);
  const int input_bytes = round_up(routes_read(p.rows) * input_pitch(size_of(p.type)), 128);
  for (int warps = 4; warps <= kBusyWarps; warps *= 2) {
    const int bytes =
        128 + kZeroBytes + panels * input_bytes + warps * Crew::warp_bytes(panel_size(p), routes);
    if ((bytes + kReservedBytes) * (kBusyWarps / warps) > gpu.shared_bytes) continue;
    return ProductPlan{.kernel = Kernel::shared_inputs,
                       .routes = routes,
                       .row_tiles = weight_tiles(p, warps * turns),
                       .route_tiles = p.route_tiles(kFewRows),
                       .warps = warps,
                       .shared_bytes = bytes,
                       .crew = {warps, turns, panels, input_bytes}};
  }
  return {};
}

bool takes_warpgroups(const Product& p, const Properties& gpu) {
  return gpu.has_warpgroups && is_half(p.type);
}

ProductPlan plan_many_rows(const Product& p, const Properties& gpu) {
  ProductPlan plan{.kernel = takes_warpgroups(p, gpu) ? Kernel::warpgroups : Kernel::many_rows,
                   .routes = many_rows(p.type),
                   .row_tiles = weight_tiles(p, kTileWarps),
                   .warps = kTileWarps};
  const auto blocks = [&](int routes) { return int64_t{plan.row_tiles} * p.route_tiles(routes); };
  const auto waves = [&](int routes) { return ceil_div(blocks(routes), gpu.multiprocessors); };
  if (plan.kernel == Kernel::warpgroups && !p.tasks) {
    if (8 * waves(256) < 5 * waves(128)) {  // a block of 256 routes takes about as long as 1.6 of 128
      plan.routes = 256;
    } else if (waves(128) == 1) {  // clusters of an odd size, or that need all of the GPU, wait for room
      const int pairs = std::clamp<int>(3 * gpu.multiprocessors / 4 / blocks(128), 1, kMostSplits / 2);
      plan.splits = std::max(2 * std::min(pairs, panel_count(p) / 4), 1);
    }
  }
  plan.route_tiles = p.route_tiles(plan.routes);
  return plan;
}

}  // namespace

// Reading the weights again from L2 for each 8 rows beats a kernel for many rows while that has few blocks.
// The one with warpgroups has enough sooner, as it can divide the columns.
bool suits_few_rows(const Product& p, const Properties& gpu) {
  const bool is_large = usual_tiles(p) > 4 * gpu.multiprocessors;
  return p.rows <= (is_large && takes_warpgroups(p, gpu) ? 2 : 6) * kFewRows;
}

ProductPlan plan_product(const Product& p, const Properties& gpu) {
  if (!p.few) return plan_many_rows(p, gpu);
  const std::optional<ProductPlan> shared = plan_shared_inputs(p, gpu);
  return shared ? *shared : plan_few_rows(p, usual_tiles(p), gpu);
}

std::optional<std::pair<ProductPlan, ProductPlan>> plan_together(Product first, Product second,
                                                                 const Properties& gpu) {
  for (const Product* p : {&first, &second}) {
    if (!has_one_route(*p) || !p->few || p->warps || p->stages || p->pending == Product::Pending::anything)
      return {};
  }
  // Both are shaped as the one with more weights would be alone, were it as large as both.
  const int64_t blocks = usual_tiles(first) + usual_tiles(second);
  const ProductPlan lead = plan_few_rows(first.bank.rows > second.bank.rows ? first : second, blocks, gpu);
  first.warps = second.warps = lead.warps;
  first.stages = second.stages = lead.ring.stages;
  const std::pair plans{plan_few_rows(first, blocks, gpu), plan_few_rows(second, blocks, gpu)};
  if (plans.first.warps != plans.second.warps) return {};
  return plans;
}

}  // namespace spillway::cuda
