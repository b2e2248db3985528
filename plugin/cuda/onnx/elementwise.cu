#include <algorithm>
#include <type_traits>

#include "cuda/onnx/elementwise.h"
#include "cuda/onnx/standard/formulas.cuh"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

template <class T>
using Arithmetic = std::conditional_t<std::is_integral_v<T>, T, float>;

template <class To>
struct Convert {
  template <class T>
  __device__ Arithmetic<To> operator()(T a, T) const {
    return static_cast<Arithmetic<To>>(a);
  }
};

// Both forms avoid 1 + erf and 1 + tanh, which cancel in the negative tail.
struct GeluOf : Gelu {
  __device__ float operator()(float a, float b) const {
    const float x = biased ? a + b : a;
    return x * (approximate ? precise_sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)) : normcdff(x));
  }
};

template <class In, class Out>
constexpr int kWidth = kVectorBytes / std::max(sizeof(In), sizeof(Out));

template <int kSize, class T>
__device__ Vector<T, kSize> load_or_repeat(const T* from, int64_t stride) {
  if (stride != 0) return load_vector<kSize>(from);
  Vector<T, kSize> copies;
  for (T& copy : copies.at) copy = *from;
  return copies;
}

// The first `vectors` threads take a vector each, and the others one of the remaining elements.
template <class In, class Out, class Function>
__global__ void map_kernel(const __grid_constant__ Elementwise p, int64_t vectors, Function function) {
  constexpr int kSize = kWidth<In, Out>;
  const int64_t item = thread_item(), position = item + min(item, vectors) * (kSize - 1);
  const Offsets at = p.walk.locate(position);
  const In *a = static_cast<const In*>(p.a) + at.a, *b = static_cast<const In*>(p.b) + at.b;
  Out* output = static_cast<Out*>(p.output) + position;
  const auto apply = [&](Arithmetic<In> x, Arithmetic<In> y) { return static_cast<Out>(function(x, y)); };
  await_previous();
  if (item < vectors) {
    const Offsets stride = p.walk.axes[0].stride;
    const auto x = load_or_repeat<kSize>(a, stride.a), y = load_or_repeat<kSize>(b, stride.b);
    Vector<Out, kSize> result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) result.at[i] = apply(x.at[i], y.at[i]);
    store_vector(output, result);
  } else if (position < p.walk.count) {
    *output = apply(*a, *b);
  }
}

// The operands' outer strides are multiples of what they span inside.
bool has_vectors(const Elementwise& p, int size) {
  const bool whole_rows = p.walk.rank == 1 || p.walk.axes[0].extent % size == 0;
  const bool dense = p.walk.axes[0].stride.a <= 1 && p.walk.axes[0].stride.b <= 1;
  return whole_rows && dense && vector_aligned(p.a, p.b, p.output);
}

template <class In, class Out = In, class Function>
void map(const Elementwise& p, Function function, Stream stream) {
  constexpr int kSize = kWidth<In, Out>;
  const int64_t vectors = has_vectors(p, kSize) ? p.walk.count / kSize : 0;
  launch(map_kernel<In, Out, Function>, thread_per_item(p.walk.count - vectors * (kSize - 1)), stream, p,
         vectors, function);
}

template <bool kIntegers, class Body>
void visit_number(DType type, Body&& body) {
  if constexpr (kIntegers) {
    if (type == DType::i32) return body(int32_t{});
    if (type == DType::i64) return body(int64_t{});
  }
  visit_float(type, body);
}

}  // namespace

bool is_direct(Formula formula, const Elementwise& p) {
  constexpr int64_t kFewElements = 1 << 18;  // for these, an element a thread is as quick
  return formula < kFirstGeneralFormula && has(kDirectTypes, p.type) &&
         (p.walk.count <= kFewElements || has_vectors(p, kVectorBytes / size_of(p.type)));
}

void evaluate(Formula formula, const Elementwise& problem, Fault* fault, Stream stream) {
  switch (formula) {
#define SPILLWAY_CASE(name, opset, inputs, types, ...) \
  case Formula::name:                                  \
    return visit_number<has(types, DType::i32)>(       \
        problem.type, [&]<class T>(T) { map<T>(problem, formulas::name{{.fault = fault}}, stream); });
    SPILLWAY_DIRECT_FORMULAS(SPILLWAY_CASE)
#undef SPILLWAY_CASE
    default:
      fail("formula ", static_cast<int>(formula), " has no direct kernel");
  }
}

void cast(const Elementwise& problem, DType to, Stream stream) {
  visit_number<true>(problem.type, [&]<class In>(In) {
    visit_number<true>(to, [&]<class Out>(Out) { map<In, Out>(problem, Convert<Out>{}, stream); });
  });
}

void gelu(const Gelu& form, const Elementwise& problem, Stream stream) {
  visit_float(problem.type, [&]<class T>(T) { map<T>(problem, GeluOf{form}, stream); });
}

void swish(const Activation& silu, SwishForm form, const Elementwise& problem, Stream stream) {
  visit_float(problem.type, [&]<class T>(T) {
    map<T>(problem, SwishOf<T>{silu, form != SwishForm::alone, form == SwishForm::gated_after_rounding},
           stream);
  });
}

}  // namespace spillway::cuda
