// Two products of one row in one launch, for the mixes of formats that most files have within Q, K and V.
// Side by side in two launches, the second would start too late to load its weights early.
#include "base/variants.h"
#include "cuda/product/few_rows.cuh"

namespace spillway::cuda {
namespace {

struct Half {
  Product product;
  Ring ring;
};

template <class F, class T>
__device__ void run_half(const Half& half, int tile) {
  FewRows<F, T, 1>(half.product, half.ring).run(Tile(half.product, kFewRows), tile * kWarpRows);
}

// The finer format is the slower, so its blocks come first.
template <class Coarse, class T>
__global__ void __maxnreg__(80) two_formats_kernel(const __grid_constant__ Half fine,
                                                   const __grid_constant__ Half coarse, int fine_tiles) {
  if (blockIdx.x < fine_tiles) {
    run_half<blocks::Q6_K, T>(fine, blockIdx.x);
  } else {
    run_half<Coarse, T>(coarse, blockIdx.x - fine_tiles);
  }
}

}  // namespace

bool multiply_together(const Product& fine, const Product& coarse, Stream stream) {
  const Format format = coarse.bank.format;
  if (fine.bank.format != Format::Q6_K || (format != Format::Q4_K && format != Format::Q5_K)) return false;
  const auto plans = plan_together(fine, coarse, properties());
  if (!plans) return false;
  const auto& [first, second] = *plans;
  const Grid grid{dim3(first.row_tiles + second.row_tiles), dim3(first.warps * kWarp),
                  std::max(first.shared_bytes, second.shared_bytes)};
  note_variant("two_formats");
  visit_half(fine.type, [&]<class T>(T) {
    launch(format == Format::Q4_K ? two_formats_kernel<blocks::Q4_K, T> : two_formats_kernel<blocks::Q5_K, T>,
           grid, stream, Half{fine, first.ring}, Half{coarse, second.ring}, first.row_tiles);
  });
  return true;
}

}  // namespace spillway::cuda
