// The product kernels of one weight format.
#pragma once

#include "cuda/product/few_rows.cuh"
#include "cuda/product/many_rows.cuh"
#include "cuda/product/shared_inputs.cuh"
#include "cuda/product/warpgroups.cuh"

namespace spillway::cuda {

template <class F>
void multiply_format(const Product& product, Stream stream) {
  visit_float(product.type, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2 && F::kCodeBits > 0) {
      if (product.few && multiply_with_shared_inputs<F, T>(product, stream)) return;
    }
    if (product.few) return multiply_few_rows<F, T>(product, stream);
    if constexpr (sizeof(T) == 2) {
      if (multiply_with_warpgroups<F, T>(product, stream)) return;
    }
    multiply_many_rows<F, T>(product, stream);
  });
}

}  // namespace spillway::cuda
