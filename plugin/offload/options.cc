#include "offload/options.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <vector>

#include "base/error.h"

namespace spillway {
namespace {

using Text = const std::string&;
using Mode = Options::Mode;
using HostSource = Options::HostSource;

struct BadValue {};

std::string lower(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

template <class T>
T number(Text text, T least = 0, T most = std::numeric_limits<T>::max()) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || !(value >= least && value <= most)) {
    throw BadValue{};
  }
  return value;
}

template <class T>
T word(Text text, std::initializer_list<std::pair<const char*, T>> choices) {
  for (const auto& [name, value] : choices) {
    if (lower(text) == name) return value;
  }
  throw BadValue{};
}

bool flag(Text text) {
  return word<bool>(text, {{"0", false}, {"false", false}, {"1", true}, {"true", true}});
}
bool is_auto(Text text) { return lower(text) == "auto"; }

std::optional<int64_t> bytes_or_auto(Text text) {
  return is_auto(text) ? std::nullopt : std::optional(number<int64_t>(text));
}

void set_budget(Options& options, Text text) {
  const auto bytes = bytes_or_auto(text);
  require(!bytes || !options.device_expert_bytes || bytes == options.device_expert_bytes,
          "session.moe.offload.device_expert_bytes and its alias gpu_budget_bytes differ");
  if (bytes) options.device_expert_bytes = bytes;
}

struct Option {
  OptionInfo info;
  void (*set)(Options&, Text);
};

#define OFFLOAD "session.moe.offload."

const Option kOptions[] = {
    {{OFFLOAD "mode", "disabled (off, 0), auto, required (on, 1)", "disabled",
      "Experts stay resident if they fit the budget, and are offloaded otherwise. `required` also fails "
      "session "
      "creation, with the reason, if an expert node cannot run on the GPU."},
     [](Options& o, Text v) {
       o.mode = word<Mode>(v, {{"disabled", Mode::disabled},
                               {"off", Mode::disabled},
                               {"0", Mode::disabled},
                               {"auto", Mode::automatic},
                               {"required", Mode::required},
                               {"on", Mode::required},
                               {"1", Mode::required}});
     }},
    {{OFFLOAD "placement", "adaptive, static", "adaptive",
      "`adaptive` moves often used experts to the GPU between steps. `static` keeps the first fill."},
     [](Options& o, Text v) { o.adaptive = word<bool>(v, {{"adaptive", true}, {"static", false}}); }},
    {{OFFLOAD "device_expert_bytes", "auto, or bytes", "auto",
      "Device memory for cached experts. `auto` takes what is free, less the reserve and the working "
      "memory."},
     set_budget},
    {{OFFLOAD "gpu_budget_bytes", "auto, or bytes", "auto", "Another name for `device_expert_bytes`."},
     set_budget},
    {{"ep.spillway.device_expert_share", "auto, or 0 to 1", "auto",
      "`device_expert_bytes` as a fraction of the size of all experts."},
     [](Options& o, Text v) {
       o.device_expert_share = is_auto(v) ? std::nullopt : std::optional(number<double>(v, 0, 1));
     }},
    {{OFFLOAD "cpu_execution", "auto, enabled (1), disabled (0)", "auto",
      "Whether the CPU computes part of the missed experts in decode. `auto` lets it while that is faster; "
      "`enabled` always gives it a part; `disabled` sends every miss over PCIe."},
     [](Options& o, Text v) {
       o.cpu_execution = word<std::optional<bool>>(
           v, {{"auto", std::nullopt}, {"enabled", true}, {"1", true}, {"disabled", false}, {"0", false}});
     }},
    {{OFFLOAD "cpu_threads", "0 to 1024", "0", "Threads that serve misses. 0 chooses from the usable cores."},
     [](Options& o, Text v) { o.cpu_threads = number<int>(v, 0, 1024); }},
    {{OFFLOAD "host_expert_bytes", "auto, or bytes", "auto",
      "Host memory for experts. If they need more, they are read from their file into a cache of this size. "
      "`auto` does that only when memory is short."},
     [](Options& o, Text v) { o.host_expert_bytes = bytes_or_auto(v); }},
    {{OFFLOAD "reserve_device_bytes", "auto, or bytes", "auto",
      "Device memory that an `auto` budget leaves free for the KV cache and activations. `auto` is 1 GiB or "
      "a tenth of the GPU's memory, whichever is more."},
     [](Options& o, Text v) { o.reserve_device_bytes = bytes_or_auto(v); }},
    {{OFFLOAD "device_working_bytes", "bytes, above 0", "268435456",
      "Device memory through which missed experts pass, beside the cache. It is raised to hold one row's "
      "experts."},
     [](Options& o, Text v) { o.device_working_bytes = number<int64_t>(v, 1); }},
    {{OFFLOAD "pinned_bytes", "auto, or bytes", "auto",
      "Staging memory for host sources that the GPU cannot read. `auto` is 64 MiB, or one row's experts if "
      "more."},
     [](Options& o, Text v) { o.pinned_bytes = bytes_or_auto(v); }},
    {{OFFLOAD "async_max_tokens", "a count", "8",
      "The most rows that count as a decode step. Longer inputs are streamed, and cannot be in a CUDA "
      "graph."},
     [](Options& o, Text v) { o.async_max_tokens = number<int>(v); }},
    {{OFFLOAD "prefill_wave_experts", "a count above 0", "32",
      "The most experts that are streamed and computed as one batch."},
     [](Options& o, Text v) { o.prefill_wave_experts = number<int>(v, 1); }},
    {{"ep.spillway.host_source", "auto, registered, staged, read", "auto",
      "Where offloaded experts come from: their file mapped and registered with CUDA, the same mapping "
      "through "
      "staging memory, or reads into a bounded cache."},
     [](Options& o, Text v) {
       o.host_source = word<std::optional<HostSource>>(v, {{"auto", std::nullopt},
                                                           {"registered", HostSource::registered},
                                                           {"staged", HostSource::staged},
                                                           {"read", HostSource::read}});
     }},
    {{"ep.spillway.doorbell_deadline_ms", "milliseconds, above 0", "10000",
      "How long the GPU waits for the host to serve a miss before the run fails."},
     [](Options& o, Text v) { o.doorbell_deadline_ms = number<int>(v, 1); }},
    {{"ep.spillway.quantize_activations", "0, 1", "1",
      "Whether CPU kernels may quantize activations to int8 blocks, which is several times faster."},
     [](Options& o, Text v) { o.quantize_activations = flag(v); }},
    {{"ep.cuda.matmul_packed_allow_unrounded_gemv", "0, 1", "1",
      "0 rounds every decoded weight to the activation type on every path, as ONNX Runtime's CUDA provider "
      "does."},
     [](Options& o, Text v) { o.unrounded_weights = flag(v); }},
    {{"ep.spillway.session_id", "text", "", "The name under which the session's statistics are found."},
     [](Options& o, Text v) { o.session_id = v; }},
    {{"enable_cuda_graph", "0, 1", "0",
      "Provider option. Captures the first run of each `gpu_graph_id` (a run entry; -1 opts out) and replays "
      "it."},
     [](Options& o, Text v) { o.enable_cuda_graph = flag(v); }},
    {{"user_compute_stream", "an address, in decimal", "0",
      "Provider option. The `cudaStream_t` on which to run. 0 gives the session a stream of its own."},
     [](Options& o, Text v) { o.user_compute_stream = number<uintptr_t>(v); }},
    {{"has_user_compute_stream", "0, 1", "0",
      "Provider option. Accepted; `user_compute_stream` alone decides."},
     [](Options&, Text v) { flag(v); }},
};

// Keys of ONNX Runtime's own offload that this provider does not act on.
constexpr const char* kInertOffloadKeys[] = {"allow_file_backing",
                                             "budget_group",
                                             "derived_cache_dir",
                                             "host_working_bytes",
                                             "min_expert_weight",
                                             "node_overrides",
                                             "popularity_file",
                                             "skip_tail_cold_only",
                                             "skip_zero_cold_doorbell",
                                             "source_root",
                                             "tail_substitution_min_rank",
                                             "tail_substitution_threshold"};

void apply(const Option& option, Text value, Options& options) {
  try {
    option.set(options, value);
  } catch (BadValue) {
    fail(option.info.key, " is '", value, "'; it takes ", option.info.values);
  }
}

void handle_unlisted(Text key, Text value, bool provider_option, const Log& log) {
  if (key == OFFLOAD "gpu_device_mem_limit") {  // a limit that is not kept must not pass as a warning
    require(value == "0", key, " is not supported; bound the experts with " OFFLOAD "device_expert_bytes");
    return;
  }
  const bool inert = std::ranges::any_of(kInertOffloadKeys, [&](Text name) { return key == OFFLOAD + name; });
  if (inert || provider_option || key.starts_with("ep.cuda.")) {
    log(Severity::warning, concat("option ", key, " has no effect in Spillway"));
  } else {
    require(!key.starts_with(OFFLOAD) && !key.starts_with("ep.spillway."), "unknown option ", key);
  }
}

}  // namespace

std::span<const OptionInfo> option_table() {
  static const auto table = [] {
    std::vector<OptionInfo> rows;
    for (const Option& option : kOptions) rows.push_back(option.info);
    return rows;
  }();
  return table;
}

Options parse_options(const std::map<std::string, std::string>& entries, const std::string& provider_prefix,
                      const Log& log) {
  Options options;
  for (const Option& option : kOptions) apply(option, option.info.default_value, options);
  for (const auto& [entry, value] : entries) {
    const bool provider_option = entry.starts_with(provider_prefix);
    const std::string key = provider_option ? entry.substr(provider_prefix.size()) : entry;
    const auto option = std::ranges::find_if(kOptions, [&](const Option& o) { return key == o.info.key; });
    if (option != std::end(kOptions)) {
      apply(*option, value, options);
    } else {
      handle_unlisted(key, value, provider_option, log);
    }
  }
  require(!options.device_expert_bytes || !options.device_expert_share,
          OFFLOAD "device_expert_bytes and ep.spillway.device_expert_share are both set");
  return options;
}

}  // namespace spillway
