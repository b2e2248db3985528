#include "experts/policy/options.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <utility>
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

std::vector<std::string> pieces(Text text, char separator) {
  std::vector<std::string> list;
  std::istringstream stream(text);
  for (std::string piece; std::getline(stream >> std::ws, piece, separator);) {
    piece.erase(piece.find_last_not_of(" \t\r\n") + 1);
    if (!piece.empty()) list.push_back(piece);
  }
  return list;
}

void set_overrides(Options& options, Text text) {
  for (Text node : pieces(text, ';')) {
    const size_t colon = node.rfind(':');  // a name may hold colons too
    if (colon == 0 || colon >= node.size() - 1) throw BadValue{};
    const auto [entry, fresh] = options.node_overrides.try_emplace(node.substr(0, colon));
    if (!fresh) throw BadValue{};
    for (Text field : pieces(node.substr(colon + 1), ',')) {
      const std::vector<std::string> sides = pieces(field, '=');
      if (sides.size() != 2) throw BadValue{};
      using Limits = Options::NodeOverride;
      entry->second.*
          word<int64_t Limits::*>(sides[0], {{"max_resident_slots", &Limits::max_resident_slots},
                                             {"device_expert_bytes", &Limits::device_expert_bytes}}) =
          number<int64_t>(sides[1]);
    }
  }
}

void set_partition_bytes(Options& options, Text text) {
  if (is_auto(text)) {
    options.partition.within_free = true;
  } else if (lower(text) != "none") {
    options.partition.bytes = std::min(options.partition.bytes, number<int64_t>(text));
  }
}

void set_resource_settings(Options& options, Text text) {
  if (text.empty()) return;
  if (std::ranges::count(text, ',') != 1) throw BadValue{};
  const std::string kib = text.substr(0, text.find(','));
  set_partition_bytes(options,
                      kib.empty() ? "auto" : std::to_string(number<int64_t>(kib, 0, INT64_MAX >> 10) << 10));
  options.partition.recorded_sizes = text.substr(kib.size() + 1);
}

void set_input_shapes(Options& options, Text text) {
  for (Text input : pieces(text, ';')) {
    const size_t open = input.rfind('['), colon = input.rfind(':', open);
    if (open == input.npos || colon == input.npos || input.back() != ']') throw BadValue{};
    auto& shape = options.partition.input_shapes[input.substr(0, input.find_last_not_of(' ', colon - 1) + 1)];
    for (Text size : pieces(input.substr(open + 1, input.size() - open - 2), ','))
      shape.push_back(number<int64_t>(size, 1));
  }
}

struct Option {
  OptionInfo info;
  void (*set)(Options&, Text);
  enum { acts, inert } effect = acts;
};

#define OFFLOAD "session.moe.offload."
#define LOADER "session.external_data_loader."
#define TACTICS "ep.cuda.gemm_tactic_cache_"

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
    {{OFFLOAD "gpu_budget_bytes", "auto, or bytes", "auto",
      "Another name for `device_expert_bytes`, which the core of onnxruntime-gpu 1.32 refuses."},
     set_budget},
    {{"ep.spillway.device_expert_share", "auto, or 0 to 1", "auto",
      "`device_expert_bytes` as a fraction of the size of all experts."},
     [](Options& o, Text v) {
       o.device_expert_share = is_auto(v) ? std::nullopt : std::optional(number<double>(v, 0, 1));
     }},
    {{OFFLOAD "cpu_execution", "auto, enabled (1), disabled (0)", "auto",
      "Whether the CPU computes part of the missed experts. `auto` lets it while that is faster; "
      "`enabled` always gives it a part; `disabled` sends every miss over PCIe."},
     [](Options& o, Text v) {
       o.cpu_execution = word<std::optional<bool>>(
           v, {{"auto", std::nullopt}, {"enabled", true}, {"1", true}, {"disabled", false}, {"0", false}});
     }},
    {{OFFLOAD "cpu_threads", "0 to 1024", "0",
      "Threads that serve misses; 0 chooses from the usable cores. On the CPU device, threads of our own for "
      "our kernels; 0 uses the runtime's."},
     [](Options& o, Text v) { o.cpu_threads = number<int>(v, 0, 1024); }},
    {{OFFLOAD "host_expert_bytes", "auto, or bytes", "auto",
      "Host memory for experts. If they need more, they are read from their file into a cache of this size. "
      "`auto` does that only when memory is short."},
     [](Options& o, Text v) { o.host_expert_bytes = bytes_or_auto(v); }},
    {{OFFLOAD "allow_file_backing", "0, 1", "1",
      "0 forbids reading experts on demand, so a `host_expert_bytes` below their size is an error."},
     [](Options& o, Text v) { o.allow_file_backing = flag(v); }},
    {{OFFLOAD "reserve_device_bytes", "auto, or bytes", "auto",
      "Device memory that an `auto` budget leaves free. `auto` is 512 MiB for activations plus the KV cache "
      "that "
      "the attention nodes declare (8,192 tokens where its length is open), and at most half of what is "
      "free."},
     [](Options& o, Text v) { o.reserve_device_bytes = bytes_or_auto(v); }},
    {{"ep.spillway.lendable_bytes", "bytes, or 0 for none", "0",
      "What the session and its budget group may come to need beside weights. In place of a reserve, the "
      "cache "
      "takes that memory and lends it when asked. `Model` sets it."},
     [](Options& o, Text v) { o.lendable_bytes = number<int64_t>(v); }},
    {{OFFLOAD "device_working_bytes", "bytes, above 0", "",
      "Device memory, beside the cache, for missed experts and a prompt's workspace. A run that needs more "
      "goes in parts. Unset, it is 256 MiB or what 4,096 rows or a step's misses need, within a quarter of "
      "the free memory."},
     [](Options& o, Text v) {
       o.device_working_bytes = v.empty() ? std::nullopt : std::optional(number<int64_t>(v, 1));
     }},
    {{OFFLOAD "host_working_bytes", "bytes, above 0", "67108864",
      "Host memory for the activations of the experts that the CPU takes in a prompt. It bounds the CPU's "
      "share."},
     [](Options& o, Text v) { o.host_working_bytes = number<int64_t>(v, 1); }},
    {{OFFLOAD "gpu_device_mem_limit", "bytes, or 0 for none", "0",
      "A limit on all device memory that the session allocates. An `auto` budget plans within it."},
     [](Options& o, Text v) { o.gpu_device_mem_limit = number<int64_t>(v); }},
    {{OFFLOAD "budget_group", "a name", "",
      "Sessions on one GPU that give the same name share one `gpu_device_mem_limit`."},
     [](Options& o, Text v) { o.budget_group = v; }},
    {{OFFLOAD "node_overrides", "name:max_resident_slots=N,device_expert_bytes=B;...", "",
      "The most that single expert nodes may hold on the GPU. Either field may be left out; `*` names all "
      "others."},
     set_overrides},
    {{OFFLOAD "popularity_file", "a path", "",
      "A profile from `spillway profile`, which chooses the cache's first fill."},
     [](Options& o, Text v) { o.popularity_file = v; }},
    {{OFFLOAD "source_root", "a path", "",
      "The folder in which the experts' files and `popularity_file` are looked up; by default the model's."},
     [](Options& o, Text v) { o.source_root = v; }},
    {{OFFLOAD "min_expert_weight", "0 to 1", "0",
      "Lossy. In offloaded decode, drops routes other than a row's first whose weight is below this."},
     [](Options& o, Text v) { o.shortcuts.pruning_weight = number<float>(v, 0, 1); }},
    {{OFFLOAD "skip_tail_cold_only", "0, 1", "1",
      "Whether `min_expert_weight` spares routes to resident experts."},
     [](Options& o, Text v) { o.shortcuts.prune_resident = !flag(v); }},
    {{OFFLOAD "tail_substitution_threshold", "0 or more", "0",
      "Lossy. In offloaded decode, a route to an absent expert whose weight is below this goes to the best "
      "resident expert instead."},
     [](Options& o, Text v) { o.shortcuts.substitution_weight = number<float>(v); }},
    {{OFFLOAD "tail_substitution_min_rank", "0 or more", "6",
      "The first rank, counted from 0, that may be substituted."},
     [](Options& o, Text v) { o.shortcuts.substitution_rank = number<int>(v); }},
    {{OFFLOAD "skip_zero_cold_doorbell", "0, 1", "0",
      "No effect: a layer without a miss never involves the host."},
     [](Options&, Text v) { flag(v); },
     Option::inert},
    {{OFFLOAD "derived_cache_dir", "a path", "", "No effect: nothing is derived from the weights."},
     [](Options&, Text) {},
     Option::inert},
    {{"ep.spillway.offload_required", "0, 1", "0",
      "Means `mode=required`. Under the name CUDAExecutionProvider, the runtime refuses that mode for most "
      "`QMoE` nodes."},
     [](Options& o, Text v) { o.offload_required = flag(v); }},
    {{"ep.spillway.deterministic", "0, 1", "0",
      "Equal inputs give equal bits whatever the cache holds: the CPU computes no misses, and the lossy "
      "options "
      "are refused."},
     [](Options& o, Text v) { o.deterministic = flag(v); }},
    {{OFFLOAD "pinned_bytes", "auto, or bytes", "auto",
      "Pinned memory where the experts' file is not registered. Staging takes 64 MiB of it, or one row's "
      "experts if more, and the most used experts the rest. `auto` is what the driver allows."},
     [](Options& o, Text v) { o.pinned_bytes = bytes_or_auto(v); }},
    {{OFFLOAD "async_max_tokens", "a count", "8",
      "The most rows that count as a decode step. Longer inputs are streamed, and cannot be in a CUDA "
      "graph. `Model` sets 64."},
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
      "How long a run waits for the threads that serve misses before it fails."},
     [](Options& o, Text v) { o.doorbell_deadline_ms = number<int>(v, 1); }},
    {{"ep.spillway.quantize_activations", "0, 1", "1",
      "Whether CPU kernels may quantize activations to blocks of int16, which is faster."},
     [](Options& o, Text v) { o.quantize_activations = flag(v); }},
    {{"session.paged_attention.skip_input_sanitizer", "0, 1", "0",
      "No effect: the attention kernel checks lengths and pages as it reads them."},
     [](Options&, Text v) { flag(v); },
     Option::inert},
    {{"ep.cuda.matmul_packed_allow_unrounded_gemv", "0, 1", "1",
      "0 rounds every decoded weight to the activation type on every path, as ONNX Runtime's CUDA provider "
      "does."},
     [](Options& o, Text v) { o.unrounded_weights = flag(v); }},
    {{"ep.spillway.qmoe_prepacked", "auto, 0, 1", "auto",
      "Whether integer `QMoE` weights are prepacked for sm_80 where the node does not say. `auto` finds that "
      "out from the weights."},
     [](Options& o, Text v) { o.qmoe_prepacked = is_auto(v) ? std::nullopt : std::optional(flag(v)); }},
    {{TACTICS "dir", "a path", "", "Turns the [tactic cache](#the-tactic-cache) on, in this folder."},
     [](Options& o, Text v) { o.tactic_cache.folder = v; }},
    {{TACTICS "prefix", "a path", "",
      "The same, in a file whose path starts with this. It wins over the folder."},
     [](Options& o, Text v) { o.tactic_cache.prefix = v; }},
    {{TACTICS "to_model", "0, 1", "0", "The same, beside the model. It wins over both."},
     [](Options& o, Text v) { o.tactic_cache.beside_model = flag(v); }},
    {{TACTICS "mode", "load_save, load, save", "load_save",
      "`load` never writes the file. `save` measures every shape anew."},
     [](Options& o, Text v) {
       std::tie(o.tactic_cache.loads, o.tactic_cache.saves) = word<std::pair<bool, bool>>(
           v, {{"load_save", {true, true}}, {"load", {true, false}}, {"save", {false, true}}});
     }},
    {{"ep.cuda.enable_gemm_auto_tune", "0, 1", "0",
      "Times the candidate kernels for each new shape of a dense product, and keeps the fastest."},
     [](Options& o, Text v) { o.gemm_auto_tune = flag(v); }},
    {{"ep.cuda.runtime_fusion.unit_swish", "0, 1", "0",
      "[Fuses](partitioning.md#fusion) a SiLU, with the product that it gates, into one kernel."},
     [](Options& o, Text v) { o.fuse_swish = flag(v); }},
    {{"ep.cuda.runtime_fusion.causal_conv_with_state", "0, 1", "0",
      "Fuses a causal convolution that is spelled with `Concat`, `Conv` and `Slice` into one kernel."},
     [](Options& o, Text v) { o.fuse_causal_conv = flag(v); }},
    {{"ep.spillway.fuse_transformer", "0, 1", "1",
      "Fuses attention and GELU where standard nodes spell them out. Saving the optimized model needs 0, "
      "which Python sets by itself."},
     [](Options& o, Text v) { o.fuse_transformer = flag(v); }},
    {{"ep.spillway.partition_bytes", "none, auto, or bytes", "none",
      "Leaves the nodes that do not [fit](partitioning.md#models-that-do-not-fit) in this much device memory "
      "to the CPU. `auto` is what is free."},
     set_partition_bytes},
    {{"session.resource_cuda_partitioning_settings", "KiB,file; either may be empty", "",
      "The same limit, as ONNX Runtime spells it. Without a number, it is what is free."},
     set_resource_settings},
    {{"session.max_shape_override", "input:[size,...];...", "",
      "The largest shapes of the inputs, at which that limit counts activations."},
     set_input_shapes},
    {{"ep.spillway.plan_file", "a path", "",
      "Writes which nodes a GPU would run to this file, and fails the session before it loads weights. It "
      "needs no GPU."},
     [](Options& o, Text v) { o.partition.plan_file = v; }},
    {{LOADER "threads", "0 to 64", "",
      "Threads that [load](partitioning.md#loading-weights) external weights through pinned memory. 0 copies "
      "from pageable memory. Unset, it follows the usable cores."},
     [](Options& o, Text v) {
       o.loader.threads = v.empty() || is_auto(v) ? std::nullopt : std::optional(number<int>(v, 0, 64));
     }},
    {{LOADER "pinned_memory_bytes", "1 MiB to 1 GiB, in bytes", "33554432",
      "The pinned memory of all those threads."},
     [](Options& o, Text v) { o.loader.pinned_bytes = number<int64_t>(v, 1 << 20, 1 << 30); }},
    {{LOADER "chunk_bytes", "4 KiB to 64 MiB, in bytes", "2097152",
      "The most that one of their copies moves."},
     [](Options& o, Text v) { o.loader.chunk_bytes = number<int64_t>(v, 4 << 10, 64 << 20); }},
    {{LOADER "min_size_bytes", "bytes", "16777216",
      "A model with fewer external weights is copied from pageable memory."},
     [](Options& o, Text v) { o.loader.min_size_bytes = number<int64_t>(v); }},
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
    {{"device_id", "a CUDA ordinal", "",
      "Provider option. The GPU to run on. It must be the one that was given to `add_provider_for_devices`."},
     [](Options& o, Text v) { o.device_id = v.empty() ? std::nullopt : std::optional(number<int>(v)); }},
    {{"gpu_mem_limit", "bytes, or 0 for none", "0",
      "Provider option. A limit on the arena, which holds weights, activations and scratch space but not the "
      "experts."},
     [](Options& o, Text v) {
       const auto bytes = number<uint64_t>(v);  // programs pass SIZE_MAX for none
       o.gpu_mem_limit = std::in_range<int64_t>(bytes) ? bytes : 0;
     }},
    {{"arena_extend_strategy", "kNextPowerOfTwo (0), kSameAsRequested (1)", "kNextPowerOfTwo",
      "Provider option. Whether the arena grows ahead of need, by an eighth and at most 64 MiB, or by what "
      "is asked."},
     [](Options& o, Text v) {
       o.exact_arena =
           word<bool>(v, {{"knextpoweroftwo", false}, {"0", false}, {"ksameasrequested", true}, {"1", true}});
     }},
    {{"use_tf32", "0, 1", "1",
      "Provider option. Whether FP32 products, convolutions and attention may round their inputs to TF32."},
     [](Options& o, Text v) { o.use_tf32 = flag(v); }},
    {{"cudnn_conv_algo_search", "EXHAUSTIVE (0), HEURISTIC (1), DEFAULT (2)", "HEURISTIC",
      "Provider option. How a convolution finds its plan: by timing the first ones that cuDNN suggests, by "
      "taking the first, or from its fallback list."},
     [](Options& o, Text v) {
       using enum Options::ConvSearch;
       o.conv_search = word<Options::ConvSearch>(v, {{"exhaustive", exhaustive},
                                                     {"0", exhaustive},
                                                     {"heuristic", heuristic},
                                                     {"1", heuristic},
                                                     {"default", fallback},
                                                     {"2", fallback}});
     }},
    {{"cudnn_conv_use_max_workspace", "0, 1", "1",
      "Provider option. 0 limits a convolution to 32 MiB of workspace."},
     [](Options& o, Text v) { o.conv_max_workspace = flag(v); }},
    {{"cudnn_conv1d_pad_to_nc1d", "0, 1", "0",
      "Provider option. Whether cuDNN sees a 1-D convolution as [N, C, 1, D] instead of [N, C, D, 1]."},
     [](Options& o, Text v) { o.conv1d_as_row = flag(v); }},
};

void apply(const Option& option, Text value, Options& options) {
  try {
    option.set(options, value);
  } catch (BadValue) {
    fail(option.info.key, " is '", value, "'; it takes ", option.info.values);
  }
}

void reconcile(Options& options, const Log& log) {
  if (options.offload_required) options.mode = Options::Mode::required;
  require(!options.device_expert_bytes || !options.device_expert_share,
          OFFLOAD "device_expert_bytes and ep.spillway.device_expert_share are both set");
  if (options.deterministic) {
    require(options.cpu_execution != true,
            "ep.spillway.deterministic rules out " OFFLOAD "cpu_execution=enabled");
    require(!options.shortcuts.any(), "ep.spillway.deterministic rules out " OFFLOAD
                                      "min_expert_weight and tail_substitution_threshold");
    options.cpu_execution = false;
    if (std::exchange(options.tactic_cache, {}).wanted())
      log(Severity::warning, "the tactic cache has no effect with ep.spillway.deterministic");
  } else if (const auto& cache = options.tactic_cache; !cache.wanted() && cache.loads != cache.saves) {
    log(Severity::warning, TACTICS "mode has no effect without a place for the cache");
  }
  const bool shapes_offload = options.device_expert_bytes || options.device_expert_share ||
                              options.host_expert_bytes || !options.node_overrides.empty() ||
                              !options.popularity_file.empty() || options.shortcuts.any();
  if (shapes_offload && options.mode == Options::Mode::disabled) {
    log(Severity::warning, "the other offload options have no effect while " OFFLOAD "mode is disabled");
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
    std::string key = provider_option ? entry.substr(provider_prefix.size()) : entry;
    for (const auto& [alias, meaning] : kLoaderAliases) key = key == alias ? meaning : key;
    const auto option = std::ranges::find_if(kOptions, [&](const Option& o) { return key == o.info.key; });
    const bool listed = option != std::end(kOptions);
    if (listed) apply(*option, value, options);
    const bool inert = listed && option->effect == Option::inert && value != option->info.default_value;
    if (listed ? inert : provider_option || key.starts_with("ep.cuda.")) {
      log(Severity::warning, concat("option ", key, " has no effect in Spillway"));
    } else {
      require(listed || !(key.starts_with(OFFLOAD) || key.starts_with("ep.spillway.")), "unknown option ",
              key);
    }
  }
  reconcile(options, log);
  return options;
}

bool RunEntries::set(const std::string& key, const std::string& value) {
  bool* const entry = key == kKeys[0]   ? &warm_up
                      : key == kKeys[1] ? &new_turn
                      : key == kKeys[2] ? &prompt
                                        : nullptr;
  if (!entry) return false;
  require(value == "0" || value == "1", key, " is '", value, "'; it takes 0, 1");
  *entry = value == "1";
  return true;
}

}  // namespace spillway
