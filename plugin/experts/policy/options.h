// Every option of the provider. The table in options.cc is the source for Python and the docs too.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/log.h"
#include "formats/experts.h"

namespace spillway {

// Defaults are in the table. An empty optional stands for "auto".
struct Options {
  enum class Mode { disabled, automatic, required };
  enum class HostSource { registered, staged, read };
  enum class ConvSearch { exhaustive, heuristic, fallback };

  struct NodeOverride {
    int64_t max_resident_slots = INT64_MAX, device_expert_bytes = INT64_MAX;
  };

  struct TacticCache {
    std::string folder, prefix;
    bool beside_model{}, loads{}, saves{};

    bool wanted() const { return beside_model || !folder.empty() || !prefix.empty(); }
  };

  struct Partition {
    int64_t bytes = INT64_MAX;
    bool within_free{};  // the device's free memory limits it too
    std::map<std::string, std::vector<int64_t>> input_shapes;
    std::string recorded_sizes, plan_file;
  };

  struct Loader {
    std::optional<int> threads;
    int64_t pinned_bytes{}, chunk_bytes{}, min_size_bytes{};
  };

  Mode mode{};
  bool adaptive{};
  std::optional<bool> cpu_execution;
  int cpu_threads{};
  int async_max_tokens{}, prefill_wave_experts{};
  int doorbell_deadline_ms{};
  bool deterministic{}, offload_required{};

  std::optional<int64_t> device_expert_bytes, reserve_device_bytes, device_working_bytes;
  std::optional<double> device_expert_share;
  int64_t lendable_bytes{};
  std::map<std::string, NodeOverride> node_overrides;
  int64_t gpu_device_mem_limit{};
  std::string budget_group;

  std::optional<HostSource> host_source;
  std::optional<int64_t> host_expert_bytes, pinned_bytes;
  int64_t host_working_bytes{};
  bool allow_file_backing{};
  std::string source_root, popularity_file;

  Shortcuts shortcuts;

  bool unrounded_weights{};
  bool quantize_activations{};
  std::optional<bool> qmoe_prepacked;
  TacticCache tactic_cache;
  std::string session_id;

  bool use_tf32{}, gemm_auto_tune{}, conv_max_workspace{}, conv1d_as_row{};
  ConvSearch conv_search{};

  bool fuse_swish{}, fuse_causal_conv{}, fuse_transformer{};
  Partition partition;
  Loader loader;

  std::optional<int> device_id;
  int64_t gpu_mem_limit{};  // 0 for none
  bool exact_arena{};
  bool enable_cuda_graph{};
  uintptr_t user_compute_stream{};
};

// What a run entry, or a dynamic option, says about a run.
struct RunEntries {
  bool warm_up = false;   // it feeds neither the statistics nor the cache policy
  bool new_turn = false;  // it starts a turn of a conversation
  bool prompt = false;    // its rows follow each other, so that more than a few are no decode step

  static constexpr const char* kKeys[] = {"ep.cuda.qmoe_in_warmup", "ep.cuda.qmoe_prefill_new_turn",
                                          "ep.spillway.prompt"};

  // Says whether the key is one of those. Throws an error naming it if the value is bad.
  bool set(const std::string& key, const std::string& value);
};

struct OptionInfo {
  const char* key;
  const char* values;
  const char* default_value;
  const char* description;
};

std::span<const OptionInfo> option_table();

// Provider options that stand for session entries.
inline constexpr std::pair<const char*, const char*> kLoaderAliases[] = {
    {"external_data_loader_reading_threads", "session.external_data_loader.threads"},
    {"external_data_loader_pinned_memory_bytes", "session.external_data_loader.pinned_memory_bytes"},
    {"external_data_loader_chunk_bytes", "session.external_data_loader.chunk_bytes"}};

// Reads a session's configuration entries, in which ONNX Runtime lists the provider options under
// `provider_prefix`. Throws an error naming the key; warns of keys that have no effect.
Options parse_options(const std::map<std::string, std::string>& entries, const std::string& provider_prefix,
                      const Log& log);

}  // namespace spillway
