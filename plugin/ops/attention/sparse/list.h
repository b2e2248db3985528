// The operators of sparse attention.
#pragma once

#include "ops/operator.h"

namespace spillway::ops {

void add_indexer_operators(std::vector<Operator>& list);
// Those above too.
void add_sparse_attention_operators(std::vector<Operator>& list);

}  // namespace spillway::ops
