// The launches of the quantized product on cards that need not be there.
#include "cuda/product/plan.h"
#include "run.h"

namespace spillway::cuda {
namespace {

using Kernel = ProductPlan::Kernel;

constexpr Properties kRtx3060{28, 80, 99 << 10, false}, kRtx4090{128, 80, 99 << 10, false},
    kRtx5090{170, 90, 99 << 10, false}, kH100{132, 90, 227 << 10, true};

Product dense(Format format, int outputs, int columns, int rows, DType type, const Properties& gpu) {
  Product product{.bank = {{format, outputs, columns}}, .rows = rows, .type = type};
  product.few = suits_few_rows(product, gpu);
  return product;
}

void check(const Product& product, const Properties& gpu) {
  const ProductPlan plan = plan_product(product, gpu);
  require(plan.shared_bytes <= gpu.shared_bytes, "a block asks for ", plan.shared_bytes, " bytes");
  require(plan.warps >= 1 && plan.warps <= kMostWarps, "a block has ", plan.warps, " warps");
  require(gpu.has_warpgroups || (plan.kernel != Kernel::warpgroups && plan.splits == 1),
          "a card is given Hopper's kernel");
  require(int64_t{plan.route_tiles} * plan.routes >= product.rows, "rows are left out");
  const int tiles = plan.kernel == Kernel::few_rows        ? 1
                    : plan.kernel == Kernel::shared_inputs ? plan.warps * plan.crew.turns
                                                           : plan.warps;
  require(plan.row_tiles * tiles * kWarpRows >= product.bank.rows, "outputs are left out");
  if (plan.kernel != Kernel::few_rows) return;
  require(plan.ring.rounds * plan.warps * kPanel >= product.bank.columns, "columns are left out");
  require(plan.ring.stages >= 1 && plan.ring.stages <= kMostStages, "a ring of ", plan.ring.stages);
}

void every_launch_fits_its_card_and_covers_its_problem() {
  for (const Properties& gpu : {kRtx3060, kRtx4090, kRtx5090, kH100}) {
    for (const Format format : {Format::F32, Format::BF16, Format::Q8_0, Format::Q4_K, Format::IQ1_S}) {
      for (const auto& [outputs, columns] :
           {std::pair{128, 256}, {768, 2048}, {7168, 18432}, {151936, 2048}}) {
        for (const int rows : {1, 2, 5, 8, 17, 64, 512, 4096}) {
          for (const DType type : {DType::f32, DType::bf16})
            check(dense(format, outputs, columns, rows, type, gpu), gpu);
        }
      }
    }
  }
}

void only_hopper_takes_warpgroups() {
  const auto kernel = [](const Properties& gpu) {
    return plan_product(dense(Format::Q4_K, 4096, 4096, 2048, DType::f16, gpu), gpu).kernel;
  };
  require(kernel(kH100) == Kernel::warpgroups && kernel(kRtx5090) == Kernel::many_rows, "a wrong kernel");
}

void blocks_that_share_a_multiprocessor_are_smaller() {
  const auto warps = [](const Properties& gpu) {
    return plan_product(dense(Format::Q4_K, 2048, 4096, 1, DType::f16, gpu), gpu).warps;
  };
  require(warps(kRtx3060) < warps(kRtx4090), "28 multiprocessors get the blocks of 128");
}

}  // namespace
}  // namespace spillway::cuda

int main() {
  using namespace spillway::cuda;
  return spillway::run_tests({every_launch_fits_its_card_and_covers_its_problem, only_hopper_takes_warpgroups,
                              blocks_that_share_a_multiprocessor_are_smaller});
}
