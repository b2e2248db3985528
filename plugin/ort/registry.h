// Every operator that a provider registers: those of ops/, and the GPU's copies and control flow.
#pragma once

#include "ops/operator.h"

namespace spillway::ort {

// Control flow has no `create`, since its kernels are the runtime's.
std::span<const ops::Operator> registry();

bool runs_on(const ops::Operator& op, ops::Device device);

// Null where the device has no kernel for this version of the node's operator.
const ops::Operator* find_operator(std::string_view domain, const ops::Node& node, ops::Device device);

}  // namespace spillway::ort
