// Dense products by cuBLASLt, which is opened on first use.
#pragma once

#include "base/dtype.h"
#include "cuda/onnx/dense/library.h"

namespace spillway::cuda {

// output = alpha * a * b + beta * output + bias, for each of `batch` matrices. No size is 0.
struct Gemm {
  struct Operand {
    const void* data;
    bool transposed;      // it is stored by columns
    int64_t pitch, step;  // in elements: between the stored lines, and between matrices
  };

  Operand a, b;  // [rows, depth] and [depth, columns]
  void* output;  // [batch, rows, columns]
  DType type;    // a float type or float64; or int8, whose output is int32
  int rows, depth, columns, batch;
  float alpha = 1, beta = 0;
  const void* bias = nullptr;  // [columns], aligned to 16 bytes; for the float types
};

class Cublas {
 public:
  struct Settings {
    bool tf32;
    bool tune;  // among the library's first suggestions and our own kernel
  };

  static void open();  // throws Unsupported if the library is missing
  static bool installed();

  explicit Cublas(Settings settings) : settings_(settings) {}

  void multiply(const Gemm& problem, const Scratch& scratch, Stream stream);

 private:
  std::vector<Plan> propose(const Gemm& problem);

  Settings settings_;
  std::shared_ptr<void> handle_;  // of the device that was current at the first product
  PlanCache plans_;
};

}  // namespace spillway::cuda
