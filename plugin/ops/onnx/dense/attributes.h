// The attributes that name an activation.
#pragma once

#include <span>

#include "formats/activation.h"
#include "ops/contract/toolkit.h"

namespace spillway::ops {

// In any letter case. Takes the parameters that it has from the front of the lists, as far as they reach.
Activation read_activation(const std::string& name, std::span<const float>& alphas,
                           std::span<const float>& betas);

}  // namespace spillway::ops
