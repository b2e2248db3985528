// A session's use of cuBLASLt and cuDNN. Neither is opened before a kernel needs it.
#pragma once

#include "cuda/dense/cublas.h"
#include "cuda/dense/cudnn.h"
#include "ops/decoder.h"

namespace spillway::ops {

class Libraries {
 public:
  static Libraries& of(Session& session);

  cuda::Cublas cublas;
  cuda::Cudnn cudnn;
  bool tf32, tune_products, conv1d_as_row;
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
