#include "ort/provider.h"

#include <algorithm>

#include "base/variants.h"
#include "offload/environment.h"

namespace spillway::ort {
namespace {

constexpr Text kOptionPrefix = "ep.spillwayexecutionprovider.";  // the runtime lowers the provider's name
constexpr uint32_t kFirstVersionWithInitializationEnd = 27;
constexpr int kOpenVersion = 1000;  // the runtime takes INT_MAX to mean the first version alone

std::vector<bool> presence(const std::vector<ops::Value>& values) {
  std::vector<bool> present;
  for (const ops::Value& value : values) present.push_back(static_cast<bool>(value));
  return present;
}

// Runtimes file the options of a provider named CUDAExecutionProvider under either of two prefixes.
void adopt_provider_options(Entries& entries) {
  const auto adopt = [&](const std::string& key, const std::string& name) {
    if (auto entry = entries.extract(key)) entries[kOptionPrefix + name] = entry.mapped();
  };
  for (const OptionInfo& option : option_table()) adopt(concat("ep.cuda.", option.key), option.key);
  constexpr std::string_view kPrefix = "ep.cudaexecutionprovider.";
  for (const auto& [key, value] : Entries(entries)) {
    if (key.starts_with(kPrefix)) adopt(key, key.substr(kPrefix.size()));
  }
}

}  // namespace

std::string Settings::entry(Text key) const {
  const auto found = entries.find(key);
  return found == entries.end() ? "" : found->second;
}

// Python answers a failure to create the provider by running without it, so a bad option becomes a refusal.
Settings read_settings(const Api& api, const OrtSessionOptions* options, const OrtLogger* logger) {
  const auto pairs = api.make(fn::GetSessionOptionsConfigEntries, fn::ReleaseKeyValuePairs, options);
  Settings settings{api.read(pairs.get()), api.log_to(logger)};
  try {
    if (api.provider_name() == std::string_view(kCudaName)) adopt_provider_options(settings.entries);
    add_environment(settings.entries, settings.log);
    settings.options = parse_options(settings.entries, kOptionPrefix, settings.log);
  } catch (const Error& error) {
    settings.options = parse_options({}, kOptionPrefix, settings.log);
    settings.refusal = error.what();
  }
  return settings;
}

struct Provider::KernelAdapter : OrtKernelImpl {
  KernelAdapter(const Registration& registration, const ops::Node& node)
      : OrtKernelImpl{kNewestVersion},
        provider(registration.provider.shared_from_this()),
        api(provider->api),
        label(describe(node)),
        has_input(presence(node.inputs)),
        has_output(presence(node.outputs)) {
    connect<&KernelAdapter::compute>(Compute);
    Release = [](OrtKernelImpl* self) { delete static_cast<KernelAdapter*>(self); };
    const auto scope = provider->enter();
    labelled([&] { kernel = registration.op.create(node, *provider->session_); });
    ++provider->kernel_count_;
    provider->place_experts_if_complete();
  }

  static Status create(void* state, const OrtKernelInfo* info, OrtKernelImpl** result) noexcept {
    const auto& registration = *static_cast<Registration*>(state);
    const Provider& owner = registration.provider;
    return owner.api.guard([&] {
      *result =
          new KernelAdapter(registration, KernelNode(owner.api, info, registration.op.name, owner.files_));
    });
  }

  void compute(OrtKernelContext* context) {
    noted_variants = {};
    labelled([&] { provider->execute(*kernel, {api, context, has_input, has_output}); });
    if (!noted_variants[0].empty()) log_if_new(noted_variants);
  }

  void log_if_new(const Variants& variants) {
    const std::lock_guard lock(mutex);
    if (std::ranges::count(logged, variants)) return;
    logged.push_back(variants);
    std::string line = label + " ran";
    for (std::string_view name : variants) line += name.empty() ? "" : concat(" ", name);
    provider->session_->log()(Severity::verbose, line);
  }

  template <class Body>
  void labelled(const Body& body) const {
    try {
      body();
    } catch (...) {
      fail(label, ": ", Api::current_message());
    }
  }

  const std::shared_ptr<Provider> provider;  // before the kernel, which it must outlive
  const Api& api;
  const std::string label;
  const std::vector<bool> has_input, has_output;
  std::unique_ptr<ops::Kernel> kernel;
  std::mutex mutex;
  std::vector<Variants> logged;
};

Provider::Provider(const Api& runtime, ops::Device device, const Settings& settings)
    : OrtEp{kNewestVersion},
      api(runtime),
      session_(std::make_unique<ops::Session>(device, settings.options, settings.log, settings.budget)),
      refusal_(settings.refusal),
      files_(settings.entry("session.model_external_initializers_file_folder_path"),
             settings.options.source_root),
      partitioner_(*session_, settings.entry("session.disable_cpu_ep_fallback") != "1"),
      registry_(api.make(fn::CreateKernelRegistry, fn::ReleaseKernelRegistry)) {
  GetName = [](const OrtEp* self) { return static_cast<const Provider*>(self)->api.provider_name(); };
  connect<&Provider::get_capability>(GetCapability);
  connect<&Provider::compile>(Compile);
  ReleaseNodeComputeInfos = [](OrtEp*, void**, size_t) {};
  connect<&Provider::get_kernel_registry>(GetKernelRegistry);
  connect<&Provider::set_dynamic_options>(SetDynamicOptions);
  for (const ops::Operator& op : ops::operators()) {
    if (runs_on(op, device)) add_kernel(op);
  }
}

OrtEp* Provider::retain() {
  self_ = shared_from_this();
  return this;
}

void Provider::release(OrtEp* provider) noexcept {
  const auto reference = std::move(static_cast<Provider*>(provider)->self_);
}

// Definitions constrain no type: the operator's contract decides.
void Provider::add_kernel(const ops::Operator& op) {
  const auto owner = api.make(fn::CreateKernelDefBuilder, fn::ReleaseKernelDefBuilder);
  OrtKernelDefBuilder* builder = owner.get();
  api(fn::KernelDefBuilder_SetOperatorType, builder, op.name);
  api(fn::KernelDefBuilder_SetDomain, builder, op.domain);
  api(fn::KernelDefBuilder_SetSinceVersion, builder, op.first_version,
      op.last_version ? op.last_version : kOpenVersion);
  api(fn::KernelDefBuilder_SetExecutionProvider, builder, api.provider_name());
  if (session_->device() == ops::Device::gpu) {
    for (int i : op.host_inputs) api(fn::KernelDefBuilder_SetInputMemType, builder, i, Placement::host_input);
    for (int i : op.host_outputs)
      api(fn::KernelDefBuilder_SetOutputMemType, builder, i, Placement::host_output);
  }
  for (const auto& [input, output] : op.aliases) {
    api(fn::KernelDefBuilder_AddInputOutputAliases, builder, &input, &output, 1);
  }
  const auto definition = api.make(fn::KernelDefBuilder_Build, fn::ReleaseKernelDef, builder);
  registrations_.push_back({*this, op});
  api(fn::KernelRegistry_AddKernel, registry_.get(), definition.get(), KernelAdapter::create,
      &registrations_.back());
}

// The runtime only logs an error from here, and carries on without the provider. So to refuse a session,
// this asks to compile one node, and `compile` fails with the reason.
void Provider::get_capability(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  auto nodes = api.list<const OrtNode*>(fn::Graph_GetNumNodes, fn::Graph_GetNodes, graph);
  std::erase_if(nodes, [&](const OrtNode* node) {
    const Text owner = api.get(fn::Node_GetEpName, node);
    return owner && *owner && owner != std::string_view(api.provider_name());
  });
  std::vector<const OrtNode*> claimed;
  try {
    const auto scope = enter();
    session_->model_path = api.get(fn::Graph_GetModelPath, graph);
    session_->source_root = files_.root(session_->model_path);
    for (const OrtNode* node : nodes) {
      if (refusal_.empty() && partitioner_.claim(GraphNode(api, graph, node, files_)))
        claimed.push_back(node);
    }
  } catch (...) {
    refusal_ = Api::current_message();
  }
  if (refusal_.empty()) {
    for (const OrtNode* node : claimed) api(fn::EpGraphSupportInfo_AddSingleNode, support, node);
  } else {
    require(!nodes.empty(), refusal_);
    api(fn::EpGraphSupportInfo_AddNodesToFuse, support, nodes.data(), 1, nullptr);
  }
}

void Provider::compile(const OrtGraph**, const OrtNode**, size_t, void**, OrtNode**) { fail(refusal_); }

// An older runtime has no hook at the end of session creation, where a failure to place them belongs.
void Provider::place_experts_if_complete() {
  const int layers = session_->expert_layers();
  if (api.version() < kFirstVersionWithInitializationEnd && layers > 0 &&
      layers == partitioner_.expert_nodes()) {
    session_->finish_initialization();
  }
}

RunEntries Provider::take_run_entries(const OrtRunOptions* options) {
  const std::lock_guard lock(entries_mutex_);
  RunEntries entries = dynamic_entries_;
  for (const Text key : RunEntries::kKeys) {
    if (const Text value = options ? api(fn::GetRunConfigEntry, options, key) : nullptr)
      accept_run_entry(entries, key, value);
  }
  dynamic_entries_.new_turn = false;
  return entries;
}

void Provider::set_dynamic_options(const Text* keys, const Text* values, size_t count) {
  const std::lock_guard lock(entries_mutex_);
  RunEntries entries = dynamic_entries_;
  for (size_t i = 0; i < count; ++i) accept_run_entry(entries, keys[i], values[i]);
  dynamic_entries_ = entries;
}

void Provider::accept_run_entry(RunEntries& entries, const std::string& key, const std::string& value) {
  const bool known = entries.set(key, value);
  if ((!known || session_->device() == ops::Device::cpu) && warned_.insert(key).second) {
    session_->log()(Severity::warning, concat("run entry ", key, " has no effect ",
                                              known ? "on the CPU device" : "in Spillway"));
  }
}

}  // namespace spillway::ort
