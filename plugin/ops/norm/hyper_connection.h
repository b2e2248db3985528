// The operators that mix several residual streams.
#pragma once

#include "ops/operator.h"

namespace spillway::ops {

void add_hyper_connection_operators(std::vector<Operator>& list);

}  // namespace spillway::ops
