// The operators that verify drafted tokens.
#pragma once

#include "ops/operator.h"

namespace spillway::ops {

Operator mamba2_verify();
Operator speculative_prefix_commit();

}  // namespace spillway::ops
