// A kernel holds all the formulas that compute in one type, and branches to one for a whole vector.
#include "cuda/onnx/standard/elements.cuh"
#include "cuda/onnx/standard/formulas.cuh"
#include "cuda/onnx/standard/map.h"

namespace spillway::cuda {
namespace {

template <class C>
constexpr int kLanes = 2 * kVectorBytes / sizeof(C);

// A formula is compiled for C if it takes one of these.
template <class C>
constexpr TypeSet kComputedIn = !std::is_integral_v<C> ? kSummedIn<C>
                                : sizeof(C) == 4       ? kIntegers | kBool
                                                       : kIntegers;

template <class C, bool kUnary>
__global__ void general_map_kernel(const __grid_constant__ Map p) {
  constexpr int N = kLanes<C>;
  constexpr TypeSet kRead = std::is_integral_v<C> ? kIntegers | kBool : kUnary ? kSummedIn<C> : kAnyType;
  const int64_t position = thread_item() * N, left = p.operands[0].walk.count - position;
  await_previous();
  if (left <= 0) return;

  C a[N] = {}, b[N] = {}, c[N] = {};
#pragma unroll 1
  for (int input = kUnary ? 0 : p.inputs - 1; input >= 0; --input) {
#pragma unroll
    for (int i = 0; i < N; ++i) c[i] = b[i], b[i] = a[i];
    const Map::Operand& operand = p.operands[input];
    fetch<C, kRead>(operand.data, operand.type, operand.bytes, Run<N>(operand.walk, position), a);
  }

  const auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = function(a[i], b[i], c[i]);
  };
  switch (p.formula) {
#define SPILLWAY_CASE(name, opset, inputs, types, ...)                      \
  case Formula::name:                                                       \
    if constexpr ((inputs == 1) == kUnary && (types & kComputedIn<C>) != 0) \
      apply(formulas::name{p.constants});                                   \
    break;
    SPILLWAY_FORMULAS(SPILLWAY_CASE)
#undef SPILLWAY_CASE
  }
  put<kUnary ? kAnyType : kRead>(p.output, p.output_type, position, 1, min(left, int64_t{N}), a);
}

}  // namespace

void map(const Map& p, Stream stream) {
  TypeSet types = 0;
  for (int i = 0; i < p.inputs; ++i) types |= set_of(p.operands[i].type);
  const auto in = [&]<class C>(C) {
    launch(p.inputs == 1 ? general_map_kernel<C, true> : general_map_kernel<C, false>,
           thread_per_item(ceil_div(p.operands[0].walk.count, kLanes<C>)), stream, p);
  };
  const bool wide = types & set_of(DType::f64, DType::i64, DType::u64, DType::u32);
  // A float cannot hold a power of an int32.
  if (types & kReals)
    return wide || (p.formula == Formula::Pow && p.output_type == DType::i32) ? in(double{}) : in(float{});
  has(types, DType::u64) ? in(uint64_t{}) : wide ? in(int64_t{}) : in(int32_t{});
}

}  // namespace spillway::cuda
