// If, Loop and Scan on the GPU. The runtime runs their bodies, and asks us to move the tensors between steps.
#pragma once

#include "ops/operator.h"
#include "ort/api.h"

namespace spillway::ort {

void add_control_flow(std::vector<ops::Operator>& list);

// `session` and `stream` last as long as `owner`, which the kernel keeps.
struct ControlFlowHost {
  std::shared_ptr<void> owner;
  const Api& api;
  ops::Session& session;
  int ordinal;
  cuda::Stream stream;
};

OrtKernelImpl* create_control_flow(const ops::Operator& op, const OrtKernelInfo* info, ControlFlowHost host);

}  // namespace spillway::ort
