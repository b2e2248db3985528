// The product kernels of one weight format.
#pragma once

#include "cuda/product/few_rows.cuh"
#include "cuda/product/many_rows.cuh"
#include "cuda/product/shared_inputs.cuh"
#include "cuda/product/warpgroups.cuh"

namespace spillway::cuda {

template <class F, class T>
void launch_product(const Product& p, const ProductPlan& plan, Stream stream) {
  using enum ProductPlan::Kernel;
  const auto run = [&](auto kernel, int shared_bytes, const auto&... shape) {
    const dim3 blocks(plan.row_tiles, plan.route_tiles, plan.splits), cluster(1, 1, plan.splits);
    launch(kernel, {blocks, dim3(plan.warps * kWarp), shared_bytes, cluster}, stream, p, shape...);
  };
  if constexpr (sizeof(T) == 2) {
    if (plan.kernel == few_rows && plan.routes == 1)
      return run(few_rows_kernel<F, T, 1>, plan.shared_bytes, plan.ring);
    if (plan.kernel == warpgroups && plan.routes == 128)
      return run(warpgroups_kernel<F, T, 128>, Steps<F, T, 128>::kSharedBytes);
    if (plan.kernel == warpgroups) return run(warpgroups_kernel<F, T, 256>, Steps<F, T, 256>::kSharedBytes);
  }
  if constexpr (sizeof(T) == 2 && F::kCodeBits > 0) {
    const auto kernel =
        plan.routes == 2 ? shared_inputs_kernel<F, T, 2> : shared_inputs_kernel<F, T, kFewRows>;
    if (plan.kernel == shared_inputs) return run(kernel, plan.shared_bytes, plan.crew);
  }
  if (plan.kernel == few_rows) return run(few_rows_kernel<F, T, kFewRows>, plan.shared_bytes, plan.ring);
  run(many_rows_kernel<F, T>, ManyRows<F, T>::kSharedBytes);
}

template <class F>
void multiply_format(const Product& product, const ProductPlan& plan, Stream stream) {
  visit_float(product.type, [&]<class T>(T) { launch_product<F, T>(product, plan, stream); });
}

}  // namespace spillway::cuda
