// A session's use of cuBLASLt and cuDNN. Neither is opened before a kernel needs it.
#pragma once

#include "cuda/onnx/dense/cublas.h"
#include "cuda/onnx/dense/cudnn.h"
#include "ops/contract/toolkit.h"

namespace spillway::ops {

class Libraries {
 public:
  static Libraries& of(Session& session);

  // These decline a node whose library is missing. `plain` products multiply dense tensors of its first
  // input's type with no factor, bias or transposition, which our own kernel does in the half types.
  void check_product(const Node& node, bool plain) const;
  void check_convolution() const;

  cuda::Cublas cublas;
  cuda::Cudnn cudnn;
  bool tf32, tune_products, conv1d_as_row;
  bool assumed;  // to be installed, by a plan for another machine
};

// As with_kernel(), for a kernel whose constructor also takes the session's libraries.
template <class K>
Operator with_libraries(Operator entry) {
  entry.check = [](const Node& node, Session& session) { K{node, Libraries::of(session)}; };
  entry.create = [](const Node& node, Session& session) -> std::unique_ptr<Kernel> {
    return std::make_unique<K>(node, Libraries::of(session));
  };
  return entry;
}

}  // namespace spillway::ops
