// cuBLASLt stores by columns, so it is asked for the transposed output: b' * a'.
#include "cuda/onnx/dense/cublas.h"

#include <bit>

#include "base/variants.h"
#include "cuda/onnx/dense/cublas_abi.h"
#include "cuda/onnx/matmul.h"

namespace spillway::cuda {
namespace {

using namespace cublas;
using Descriptor = std::shared_ptr<void>;

constexpr uint64_t kMostWorkspace = 32 << 20;  // what NVIDIA recommends for Hopper
constexpr int kMostRivals = 8;

const Api& api() {
  static const Api opened;
  return opened;
}

void check_status(int status) {
  if (status != 0) fail("cuBLASLt failed: ", api().status_text(status));
}

template <class... Parameters, class... Arguments>
Descriptor make(int (*create)(void**, Parameters...), Api::Destroy destroy, Arguments... arguments) {
  void* made;
  check_status(create(&made, arguments...));
  return {made, destroy};
}

template <class T>
void set(Api::Set function, const Descriptor& descriptor, Constant attribute, T value) {
  check_status(function(descriptor.get(), attribute, &value, sizeof value));
}

Constant code_of(DType type) {
  return type == DType::f32    ? CUDA_R_32F
         : type == DType::f16  ? CUDA_R_16F
         : type == DType::bf16 ? CUDA_R_16BF
         : type == DType::f64  ? CUDA_R_64F
         : type == DType::i8   ? CUDA_R_8I
                               : CUDA_R_32I;
}

DType output_type(const Gemm& p) { return p.type == DType::i8 ? DType::i32 : p.type; }
Gemm::Operand output_of(const Gemm& p) { return {p.output, false, p.columns, int64_t{p.rows} * p.columns}; }

uint32_t alignment(const Gemm::Operand& x, DType type, int batch) {
  return alignment_of(x.data, x.pitch * size_of(type), batch > 1 ? x.step * size_of(type) : 0);
}

Descriptor layout(const Gemm::Operand& x, DType type, int rows, int columns, int32_t batch) {
  const Descriptor made = make(api().create_layout, api().destroy_layout, code_of(type),
                               x.transposed ? rows : columns, x.transposed ? columns : rows, x.pitch);
  if (batch > 1) {
    set(api().set_layout, made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    set(api().set_layout, made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, x.step);
  }
  return made;
}

// The bytes of alpha or beta in the type of the sums, padded with zeros.
uint64_t factor(float value, DType sums) {
  return sums == DType::f64   ? std::bit_cast<uint64_t>(double{value})
         : sums == DType::i32 ? static_cast<uint32_t>(value)
                              : std::bit_cast<uint32_t>(value);
}

// Adds our own kernel, where it computes the same.
void add_own_kernel(const Gemm& p, std::vector<Plan>& plans) {
  const auto dense = [](const Gemm::Operand& x, int64_t rows, int64_t columns) {
    return !x.transposed && x.pitch == columns && (x.step == 0 || x.step == rows * columns);
  };
  if (!is_half(p.type) || p.alpha != 1 || p.beta != 0 || p.bias) return;
  if (!dense(p.a, p.rows, p.depth) || !dense(p.b, p.depth, p.columns)) return;
  DenseMatMul own{.type = p.type, .rows = p.rows, .depth = p.depth, .columns = p.columns};
  own.batch.wrap(p.batch, {p.a.step != 0, p.b.step != 0});
  plans.push_back({workspace_bytes(own), [own](const Buffers& at, void* workspace, Stream stream) mutable {
                     own.a = at.a, own.b = at.b, own.output = at.output;
                     matmul(own, workspace, stream);
                   }});
}

}  // namespace

void Cublas::open() { api(); }

bool Cublas::installed() {
  static const bool found = [] {
    try {
      return open(), true;
    } catch (const Unsupported&) {
      return false;
    }
  }();
  return found;
}

void Cublas::multiply(const Gemm& p, const Scratch& scratch, Stream stream) {
  PlanCache::Key key{int(p.type), p.rows, p.depth, p.columns, p.batch, p.bias != nullptr};
  for (const float value : {p.alpha, p.beta}) key.push_back(std::bit_cast<int32_t>(value));
  for (const Gemm::Operand& x : {p.a, p.b, output_of(p)})
    key.insert(key.end(), {x.transposed, x.pitch, x.step, alignment_of(x.data)});
  const int64_t bytes = output_of(p).step * p.batch * size_of(output_type(p));
  plans_.run(key, [&] { return propose(p); }, {p.a.data, p.b.data, p.bias, p.output, bytes}, scratch, stream);
}

std::vector<Plan> Cublas::propose(const Gemm& p) {
  const Api& lt = api();
  if (!handle_) handle_ = make(lt.create, lt.destroy);

  const DType sums = is_half(p.type) ? DType::f32 : output_type(p);
  const Constant compute = sums == DType::f64                       ? CUBLAS_COMPUTE_64F
                           : sums == DType::i32                     ? CUBLAS_COMPUTE_32I
                           : p.type == DType::f32 && settings_.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                    : CUBLAS_COMPUTE_32F;
  const Descriptor product = make(lt.create_product, lt.destroy_product, compute, code_of(sums));
  set(lt.set_product, product, CUBLASLT_MATMUL_DESC_TRANSA, p.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(lt.set_product, product, CUBLASLT_MATMUL_DESC_TRANSB, p.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (p.bias) {
    set(lt.set_product, product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(lt.set_product, product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
  }
  const Descriptor a = layout(p.a, p.type, p.rows, p.depth, p.batch);
  const Descriptor b = layout(p.b, p.type, p.depth, p.columns, p.batch);
  const Descriptor c = layout(output_of(p), output_type(p), p.rows, p.columns, p.batch);

  const Descriptor preference = make(lt.create_preference, lt.destroy_preference);
  const auto prefer = [&](Constant what, auto value) { set(lt.set_preference, preference, what, value); };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(p.b, p.type, p.batch));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(p.a, p.type, p.batch));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(output_of(p), output_type(p), p.batch));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(output_of(p), output_type(p), p.batch));

  Suggestion suggestions[kMostRivals];
  int count = 0;
  check_status(lt.suggest(handle_.get(), product.get(), b.get(), a.get(), c.get(), c.get(), preference.get(),
                          settings_.tune ? kMostRivals : 1, suggestions, &count));
  require(count > 0, "cuBLASLt has no kernel for ", p.batch, " products of [", p.rows, ", ", p.depth,
          "] and [", p.depth, ", ", p.columns, "] in ", p.type);

  std::vector<Plan> plans;
  const uint64_t alpha = factor(p.alpha, sums), beta = factor(p.beta, sums);
  for (int i = 0; i < count; ++i) {
    const auto launch = [handle = handle_, how = suggestions[i], product, a, b, c, alpha, beta](
                            const Buffers& at, void* workspace, Stream stream) {
      note_variant("cublasLt");
      if (at.bias) set(api().set_product, product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, at.bias);
      check_status(api().multiply(handle.get(), product.get(), &alpha, at.b, b.get(), at.a, a.get(), &beta,
                                  at.output, c.get(), at.output, c.get(), how.algorithm, workspace,
                                  how.workspace_bytes, stream));
    };
    plans.push_back({static_cast<int64_t>(suggestions[i].workspace_bytes), launch});
  }
  if (settings_.tune) add_own_kernel(p, plans);
  return plans;
}

}  // namespace spillway::cuda
