// The slice of cuBLASLt 13's ABI that we use. Constants keep NVIDIA's names, so that a test can compare them.
#pragma once

#include "cuda/onnx/dense/library.h"

namespace spillway::cuda::cublas {

enum Constant : int {
  CUDA_R_32F = 0,
  CUDA_R_64F = 1,
  CUDA_R_16F = 2,
  CUDA_R_8I = 3,
  CUDA_R_32I = 10,
  CUDA_R_16BF = 14,

  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_64F = 70,
  CUBLAS_COMPUTE_32I = 72,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
  CUBLAS_OP_N = 0,
  CUBLAS_OP_T = 1,

  CUBLASLT_MATMUL_DESC_TRANSA = 3,
  CUBLASLT_MATMUL_DESC_TRANSB = 4,
  CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
  CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
  CUBLASLT_EPILOGUE_BIAS = 4,

  CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5,
  CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,

  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2,
};

struct Suggestion {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

// Handles and descriptors are `void*`, and a status of 0 is success.
struct Api {
  using Set = int (*)(void* descriptor, Constant attribute, const void* value, size_t bytes);
  using Destroy = int (*)(void*);

  void* library = open_nvidia_library("libcublasLt.so.13");
  Symbol find(const char* name) const { return {library, name}; }

  int (*create)(void** handle) = find("cublasLtCreate");
  Destroy destroy = find("cublasLtDestroy");
  const char* (*status_text)(int) = find("cublasLtGetStatusString");

  int (*create_product)(void**, Constant compute, Constant scale_type) = find("cublasLtMatmulDescCreate");
  Set set_product = find("cublasLtMatmulDescSetAttribute");
  Destroy destroy_product = find("cublasLtMatmulDescDestroy");

  int (*create_layout)(void**, Constant type, uint64_t rows, uint64_t columns,
                       int64_t pitch) = find("cublasLtMatrixLayoutCreate");
  Set set_layout = find("cublasLtMatrixLayoutSetAttribute");
  Destroy destroy_layout = find("cublasLtMatrixLayoutDestroy");

  int (*create_preference)(void**) = find("cublasLtMatmulPreferenceCreate");
  Set set_preference = find("cublasLtMatmulPreferenceSetAttribute");
  Destroy destroy_preference = find("cublasLtMatmulPreferenceDestroy");

  int (*suggest)(void* handle, void* product, void* a, void* b, void* c, void* d, void* preference,
                 int wanted, Suggestion*, int* count) = find("cublasLtMatmulAlgoGetHeuristic");
  int (*multiply)(void* handle, void* product, const void* alpha, const void* a, void* a_layout,
                  const void* b, void* b_layout, const void* beta, const void* c, void* c_layout, void* d,
                  void* d_layout, const uint64_t* algorithm, void* workspace, size_t bytes,
                  Stream) = find("cublasLtMatmul");
};

}  // namespace spillway::cuda::cublas
