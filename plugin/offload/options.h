// Every option of the provider. The table in options.cc is the source for Python and the docs too.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "base/log.h"

namespace spillway {

// Defaults are in the table. An empty optional stands for "auto".
struct Options {
  enum class Mode { disabled, automatic, required };
  enum class HostSource { registered, staged, read };

  Mode mode{};
  bool adaptive{};
  std::optional<bool> cpu_execution;
  int cpu_threads{};
  std::optional<int64_t> device_expert_bytes;
  std::optional<double> device_expert_share;
  std::optional<int64_t> host_expert_bytes, reserve_device_bytes, pinned_bytes;
  int64_t device_working_bytes{};
  int async_max_tokens{}, prefill_wave_experts{};
  std::optional<HostSource> host_source;
  int doorbell_deadline_ms{};

  bool unrounded_weights{};
  bool quantize_activations{};
  std::string session_id;

  bool enable_cuda_graph{};
  uintptr_t user_compute_stream{};
};

struct OptionInfo {
  const char* key;
  const char* values;
  const char* default_value;
  const char* description;
};

std::span<const OptionInfo> option_table();

// Reads a session's configuration entries, in which ONNX Runtime lists the provider options under
// `provider_prefix`. Throws an error naming the key; warns of keys that have no effect.
Options parse_options(const std::map<std::string, std::string>& entries, const std::string& provider_prefix,
                      const Log& log);

}  // namespace spillway
