#include <algorithm>

#include "base/variants.h"
#include "cuda/product/narrow.h"
#include "cuda/product/packed.h"
#include "cuda/product/plan.h"
#include "cuda/runtime/launch.cuh"

namespace spillway::cuda {
namespace {

constexpr int kMostRoutesALaunch = 1 << 20;  // within the grid's limit

// One thread a group.
template <class F>
__global__ void gather_kernel(const PackedGather p) {
  await_previous();
  const int groups = p.table.columns / kGroup;
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, item = at / groups;
  if (item >= p.count) return;
  int64_t row = p.index_type == DType::i32 ? static_cast<const int32_t*>(p.indices)[item]
                                           : static_cast<const int64_t*>(p.indices)[item];
  if (row < 0 || row >= p.table.rows) row = 0;
  const auto weights = p.table.group<F>(static_cast<int>(row), static_cast<int>(at % groups));
#pragma unroll
  for (int i = 0; i < kGroup; ++i) store_float(p.output, p.output_type, at * kGroup + i, weights[i]);
}

// One thread an element.
__global__ void quantized_gather_kernel(const QuantizedGather p) {
  await_previous();
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at < p.output_size) store_float(p.output, p.type, at, p[at]);
}

Product product_of(const PackedMatMul& problem) {
  const Bank& weights = problem.weights;
  const Tactic& tactic = problem.tactic;
  const auto epilogue = problem.raw_sums      ? Product::Epilogue::raw
                        : problem.up.rows > 0 ? Product::Epilogue::pair
                        : problem.stored_up   ? Product::Epilogue::gate_stored
                                              : Product::Epilogue::activate;
  Product product{.bank = weights,
                  .up = problem.up,
                  .epilogue = epilogue,
                  .activation = problem.activation,
                  .rows = problem.rows,
                  .heads = problem.heads,
                  .head_bytes = weights.planes[kCodes].expert_bytes,
                  .warps = tactic.warps,
                  .stages = tactic.stages,
                  .input = problem.input,
                  .input_pitch = problem.input_pitch ? problem.input_pitch : weights.columns,
                  .stored_up = problem.stored_up,
                  .output = problem.output,
                  .output_pitch = problem.output_pitch ? problem.output_pitch : weights.rows,
                  .type = problem.type,
                  .round_weights = problem.round_weights,
                  .pending = problem.beside_previous    ? Product::Pending::nothing
                             : problem.constant_weights ? Product::Pending::input
                                                        : Product::Pending::anything};
  product.few = tactic.kernel == Tactic::Kernel::automatic ? suits_few_rows(product, properties())
                                                           : tactic.kernel == Tactic::Kernel::few_rows;
  for (Part part : {kCodes, kScales, kZeros}) {
    product.places[part] = reinterpret_cast<uintptr_t>(weights.planes[part].data);
    product.up_places[part] = reinterpret_cast<uintptr_t>(problem.up.planes[part].data);
  }
  return product;
}

}  // namespace

void gather(const QuantizedGather& problem, Stream stream) {
  constexpr int kThreads = 256;
  const int blocks = narrow<int>(ceil_div(problem.output_size, kThreads), "the output's size");
  launch(quantized_gather_kernel, {dim3(blocks), dim3(kThreads)}, stream, problem);
}

void gather(const PackedGather& problem, Stream stream) {
  constexpr int kThreads = 64;
  const int64_t groups = problem.count * (problem.table.columns / kGroup);
  const Grid grid{dim3(narrow<int>(ceil_div(groups, kThreads), "the output's size")), dim3(kThreads)};
  visit(problem.table.format, [&]<class F>(F) {
    if constexpr (!kIsPlanar<F>) launch(gather_kernel<F>, grid, stream, problem);
  });
}

void multiply(Product product, Stream stream) {
  if (product.input_pitch == 0) product.input_pitch = product.bank.columns;
  if (product.output_pitch == 0) product.output_pitch = product.bank.rows;
  product.scale_bytes = size_of(product.bank.scaling.type);
  constexpr const char* kNames[] = {"few_rows", "shared_inputs", "warpgroups", "many_rows"};
  const ProductPlan plan = plan_product(product, properties());
  note_variant(kNames[int(plan.kernel)]);
  visit(product.bank.format, [&]<class F>(F) { multiply_format<F>(product, plan, stream); });
}

void matmul(const PackedMatMul& problem, Stream stream) {
  const bool plain = problem.input_pitch == 0 && problem.up.rows == 0 && !problem.stored_up;
  if (problem.tactic.kernel == Tactic::Kernel::automatic && plain && is_narrow(problem))
    return multiply_narrow(problem, stream);
  Product product = product_of(problem);
  const int most = kMostRoutesALaunch / problem.heads;
  for (int64_t row = 0; row < problem.rows; row += most) {
    const int64_t route = row * problem.heads;
    product.rows = static_cast<int>(std::min<int64_t>(most, problem.rows - row));
    product.input =
        static_cast<const uint8_t*>(problem.input) + route * product.input_pitch * size_of(problem.type);
    product.output = static_cast<uint8_t*>(problem.output) +
                     route * product.output_pitch * size_of(problem.raw_sums ? DType::f32 : problem.type);
    if (problem.stored_up) product.stored_up = problem.stored_up + route * problem.weights.rows;
    multiply(product, stream);
  }
}

void matmul_side_by_side(std::span<const PackedMatMul> problems, Stream stream) {
  size_t done = 0;
  if (problems.size() > 1) {
    const Product first = product_of(problems[0]), second = product_of(problems[1]);
    if (multiply_together(first, second, stream) || multiply_together(second, first, stream)) done = 2;
  }
  for (PackedMatMul problem : problems.subspan(done)) {
    problem.beside_previous = done++ > 0;
    matmul(problem, stream);
  }
}

}  // namespace spillway::cuda
