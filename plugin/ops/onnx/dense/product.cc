#include "ops/onnx/dense/product.h"

#include <algorithm>

#include "cuda/onnx/matmul.h"
#include "cuda/onnx/rearrange.h"

namespace spillway::ops {
namespace {

int side(const Axes& axes) {
  return limited(extents_of(axes).elements(), 0, cuda::kMaxDenseSide, "a matrix's side");
}

// The axes as one, where their strides allow it. The stride is 0 for a single element.
std::optional<Stride> merge(const Axes& axes) {
  Stride merged{1, 0};
  for (const Stride& axis : axes) {
    if (axis.extent == 1) continue;
    if (merged.extent > 1 && merged.stride != axis.stride * axis.extent) return {};
    merged = {merged.extent * axis.extent, axis.stride};
  }
  return merged;
}

// How one matrix lies in memory, if that is by rows or by columns.
std::optional<cuda::Gemm::Operand> address(const Matrices& x) {
  const auto rows = merge(x.rows), columns = merge(x.columns);
  if (!rows || !columns) return {};
  for (const bool transposed : {false, true}) {
    const Stride lines = transposed ? *columns : *rows, along = transposed ? *rows : *columns;
    const int64_t pitch = lines.extent == 1 ? along.extent : lines.stride;
    if ((along.extent == 1 || along.stride == 1) && pitch >= along.extent)
      return cuda::Gemm::Operand{x.data, transposed, pitch};
  }
  return {};
}

cuda::Gemm::Operand prepare(const Matrices& x, DType type, Context& context) {
  const auto batch = merge(x.batch);
  if (auto operand = address(x); operand && batch) return operand->step = batch->stride, *operand;

  // The copy keeps an axis of neighbouring elements innermost, where there is one.
  const bool transposed = !x.rows.empty() && x.rows.back().stride == 1;
  const bool shared = batch && batch->stride == 0;
  Axes all = shared ? Axes{} : x.batch;
  for (const Axes& axes : {transposed ? x.columns : x.rows, transposed ? x.rows : x.columns})
    all.insert(all.end(), axes.begin(), axes.end());
  void* copy =
      context.scratch(checked_product(extents_of(all).elements(), size_of(type), "an operand's size"));
  copy_view(context, x.data, type, all, copy);
  return {copy, transposed, side(transposed ? x.rows : x.columns),
          shared ? 0 : int64_t{side(x.rows)} * side(x.columns)};
}

// The product as our own kernel takes it, if it does.
std::optional<cuda::DenseMatMul> as_plain(const Product& p) {
  if (!is_half(p.type) || p.alpha != 1 || p.beta != 0 || p.bias) return {};
  for (const Matrices* x : {&p.a, &p.b}) {
    const auto operand = address(*x);
    if (!operand || operand->transposed || operand->pitch != side(x->columns)) return {};
  }
  cuda::DenseMatMul plain{p.a.data,       p.b.data,          p.output,         p.type,
                          side(p.a.rows), side(p.a.columns), side(p.b.columns)};
  const int64_t a_size = int64_t{plain.rows} * plain.depth, b_size = int64_t{plain.depth} * plain.columns;
  for (size_t i = p.a.batch.size(); i-- > 0;) {
    const Stride a = p.a.batch[i], b = p.b.batch[i];
    if (a.extent > 1 && (a.stride % a_size || b.stride % b_size)) return {};
    plain.batch.wrap(a.extent, {a.stride / a_size, b.stride / b_size});
  }
  return plain;
}

// A depth of 0 becomes a depth of 1, of zeros.
void replace_with_zeros(Product& p, Context& context) {
  const int64_t bytes = int64_t{std::max(side(p.a.rows), side(p.b.columns))} * size_of(p.type);
  void* zeros = context.scratch(bytes);
  cuda::clear(zeros, bytes, context.stream());
  const Axes batch = broadcast_axes({}, extents_of(p.a.batch));
  p.a = {zeros, batch, {{side(p.a.rows), 1}}, {}};
  p.b = {zeros, batch, {}, {{side(p.b.columns), 1}}};
}

}  // namespace

Axes axes_of(const Shape& dense) {
  Axes axes;
  for (int i = 0; i < dense.rank(); ++i) axes.push_back({dense[i], dense.product(i + 1, dense.rank())});
  return axes;
}

Axes broadcast_axes(Axes axes, const Shape& to) {
  axes.insert(axes.begin(), to.size() - axes.size(), {1, 0});
  for (size_t i = 0; i < axes.size(); ++i) axes[i] = {to[i], axes[i].extent == 1 ? 0 : axes[i].stride};
  return axes;
}

Shape extents_of(const Axes& axes) {
  Shape shape;
  for (const Stride& axis : axes) shape.push_back(axis.extent);
  return shape;
}

void copy_view(Context& context, const void* data, DType type, const Axes& axes, void* to) {
  cuda::Walk walk;
  for (size_t i = axes.size(); i-- > 0;) walk.wrap(axes[i].extent, {axes[i].stride, walk.count});
  cuda::copy_strided(to, data, size_of(type), walk, context.stream());
}

void multiply(Product p, Libraries& libraries, Context& context) {
  if (extents_of(p.a.batch).elements() == 0 || side(p.a.rows) == 0 || side(p.b.columns) == 0) return;
  if (side(p.a.columns) == 0) replace_with_zeros(p, context);

  // With one matrix on the right, the batch is only more rows.
  if (const auto right = merge(p.b.batch); right && right->stride == 0) {
    Axes rows = p.a.batch;
    rows.insert(rows.end(), p.a.rows.begin(), p.a.rows.end());
    if (const Matrices all{p.a.data, {}, rows, p.a.columns}; address(all) && !address(all)->transposed)
      p.a = all, p.b.batch = {};
  }

  // Decoding never opens the library, unless it is to be timed against it.
  if (const auto plain = as_plain(p)) {
    if ((plain->rows <= cuda::kMaxFewDenseRows && !libraries.tune_products) || !cuda::Cublas::installed()) {
      const int64_t bytes = cuda::workspace_bytes(*plain);
      return cuda::matmul(*plain, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
    }
  }
  libraries.cublas.multiply(
      {prepare(p.a, p.type, context), prepare(p.b, p.type, context), p.output, p.type, side(p.a.rows),
       side(p.a.columns), side(p.b.columns),
       narrow<int>(extents_of(p.a.batch).elements(), "the number of matrices"), p.alpha, p.beta, p.bias},
      scratch_of(context), context.stream());
}

}  // namespace spillway::ops
