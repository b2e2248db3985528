// Brings a store's files into the page cache, so that registering them will be quick.
#pragma once

#include <stop_token>

#include "experts/policy/host_store.h"

namespace spillway::offload {

// Whether nearly all of the store is in memory already.
bool is_cached(std::span<const HostStore::Tensor> tensors);

// Every tensor has a file. It ends early if asked to, or at a failed read, which whoever needs those bytes
// will meet again.
void read_ahead(std::span<const HostStore::Tensor> tensors, const std::stop_token& stop);

}  // namespace spillway::offload
