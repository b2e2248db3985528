#pragma once

#include <functional>
#include <string>

namespace spillway {

enum class Severity { verbose, info, warning, error };  // numbered as in ONNX Runtime

using Log = std::function<void(Severity, const std::string&)>;

}  // namespace spillway
