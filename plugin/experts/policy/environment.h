// The environment variables of ONNX Runtime's CUDA provider.
#pragma once

#include <map>

#include "base/log.h"

namespace spillway {

// Adds the session entry that a variable stands for, unless it is set, and warns of those without one.
void add_environment(std::map<std::string, std::string>& entries, const Log& log);

}  // namespace spillway
