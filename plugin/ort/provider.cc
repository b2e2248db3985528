#include "ort/provider.h"

#include <algorithm>

#include "base/variants.h"
#include "experts/policy/environment.h"
#include "ort/registry.h"

namespace spillway::ort {
namespace {

constexpr uint32_t kFirstVersionWithInitializationEnd = 27;
constexpr int kOpenVersion = 1000;  // the runtime takes INT_MAX to mean the first version alone

std::vector<Port> ports_in_order(const std::vector<ops::Value>& values) {
  std::vector<Port> ports;
  for (const ops::Value& value : values) ports.push_back({value ? static_cast<int>(ports.size()) : -1});
  return ports;
}

std::vector<Port> ports_among(const std::vector<ops::Value>& values, const std::vector<std::string>& names) {
  std::vector<Port> ports;
  for (const ops::Value& value : values) {
    const auto found = std::ranges::find(names, value.name);
    require(!value || found != names.end(), "the runtime's fused node lacks ", value.name);
    ports.push_back({value ? static_cast<int>(found - names.begin()) : -1});
  }
  return ports;
}

std::vector<std::string> names_of(const Api& api, const std::vector<const OrtValueInfo*>& values) {
  std::vector<std::string> names;
  for (const OrtValueInfo* value : values) names.push_back(api.get(fn::GetValueInfoName, value));
  return names;
}

// Runtimes file the options of a provider named CUDAExecutionProvider under either of two prefixes.
void adopt_provider_options(Entries& entries) {
  const auto adopt = [&](const std::string& key, const std::string& name) {
    if (auto entry = entries.extract(key)) entries[kOptionPrefix + name] = entry.mapped();
  };
  for (const OptionInfo& option : option_table()) adopt(concat("ep.cuda.", option.key), option.key);
  for (const auto& [alias, key] : kLoaderAliases) adopt(concat("ep.cuda.", alias), alias);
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
    if (!settings.options.partition.recorded_sizes.empty() &&
        api.provider_name() != std::string_view(kCudaName))
      settings.log(Severity::warning,
                   "the file in session.resource_cuda_partitioning_settings has no effect under the "
                   "provider's own name");
  } catch (const Error& error) {
    settings.options = parse_options({}, kOptionPrefix, settings.log);
    settings.refusal = error.what();
  }
  return settings;
}

struct Provider::BoundKernel {
  BoundKernel(Provider& owner, const ops::Operator& op, const ops::Node& node)
      : provider(owner.shared_from_this()),
        label(describe(node)),
        inputs(ports_in_order(node.inputs)),
        outputs(ports_in_order(node.outputs)) {
    const auto scope = provider->enter();
    // Packed weights count on either device, so that a model behaves alike wherever it fits.
    for (const ops::Value& input : node.inputs) {
      if (input.file && op.on_cpu && (input.host_data || op.schema))
        provider->session_->watch(input.file->path);
    }
    labelled([&] { kernel = op.create(node, *provider->session_); });
    ++provider->kernel_count_;
    provider->place_experts_if_complete();
  }

  void compute(OrtKernelContext* context) {
    noted_variants = {};
    labelled([&] { provider->execute(*kernel, {provider->api, context, label, inputs, outputs}); });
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
  const std::string label;
  std::vector<Port> inputs, outputs;
  std::unique_ptr<ops::Kernel> kernel;
  std::mutex mutex;
  std::vector<Variants> logged;
};

struct Provider::KernelAdapter : OrtKernelImpl {
  KernelAdapter(Provider& provider, const ops::Operator& op, const ops::Node& node)
      : OrtKernelImpl{kNewestVersion}, api(provider.api), bound(provider, op, node) {
    connect<&KernelAdapter::compute>(Compute);
    Release = [](OrtKernelImpl* self) { delete static_cast<KernelAdapter*>(self); };
  }

  static Status create(void* state, const OrtKernelInfo* info, OrtKernelImpl** result) noexcept {
    Provider& provider = static_cast<Registration*>(state)->provider;
    const ops::Operator& op = static_cast<Registration*>(state)->op;
    return provider.api.guard([&] {
      provider.before_kernel();
      *result = op.create ? new KernelAdapter(provider, op,
                                              KernelNode(provider.api, info, op.name, provider.files_))
                          : provider.create_control_flow(op, info);
    });
  }

  void compute(OrtKernelContext* context) { bound.compute(context); }

  const Api& api;
  BoundKernel bound;
};

// The runtime orders a fused node's inputs and outputs as it likes.
struct Provider::FusionAdapter : OrtNodeComputeInfo {
  FusionAdapter(Provider& provider, const Fusion& fusion, const std::vector<std::string>& inputs,
                const std::vector<std::string>& outputs)
      : OrtNodeComputeInfo{kNewestVersion}, api(provider.api), bound(provider, *fusion.op, fusion.node) {
    bound.inputs = ports_among(fusion.node.inputs, inputs);
    bound.outputs = ports_among(fusion.node.outputs, outputs);
    for (const int index : fusion.flat_inputs) bound.inputs[index].flat = true;
    connect<&FusionAdapter::create_state>(CreateState);
    connect<&FusionAdapter::compute>(Compute);
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  }

  void create_state(OrtNodeComputeContext*, void** state) {
    bound.provider->before_kernel(), *state = nullptr;
  }
  void compute(void*, OrtKernelContext* context) { bound.compute(context); }

  const Api& api;
  BoundKernel bound;
};

Provider::Provider(const Api& runtime, ops::Device device, const Settings& settings)
    : OrtEp{runtime.version()},  // 1.26 refuses a version above its own
      api(runtime),
      session_(std::make_unique<ops::Session>(device, settings.options, settings.log, settings.budget)),
      refusal_(settings.refusal),
      files_(settings.entry("session.model_external_initializers_file_folder_path"),
             settings.options.source_root),
      partitioner_(*session_, api.provider_name(), settings.entry("session.disable_cpu_ep_fallback") != "1"),
      registry_(api.make(fn::CreateKernelRegistry, fn::ReleaseKernelRegistry)) {
  GetName = [](const OrtEp* self) { return static_cast<const Provider*>(self)->api.provider_name(); };
  connect<&Provider::get_capability>(GetCapability);
  connect<&Provider::compile>(Compile);
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** kernels, size_t count) {
    for (OrtNodeComputeInfo* kernel : std::span(kernels, count)) delete static_cast<FusionAdapter*>(kernel);
  };
  connect<&Provider::get_kernel_registry>(GetKernelRegistry);
  connect<&Provider::set_dynamic_options>(SetDynamicOptions);
  for (const ops::Operator& op : registry()) {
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
  std::vector<Claim> claims;
  try {
    // A plan is written anew in each pass, of which the first may be a trial before functions are inlined.
    if (!session_->options().partition.plan_file.empty()) refusal_.clear();
    if (refusal_.empty()) claims = partition(graph);
  } catch (...) {
    refusal_ = Api::current_message();
  }
  if (!refusal_.empty()) {
    require(!nodes.empty(), refusal_);
    return api(fn::EpGraphSupportInfo_AddNodesToFuse, support, nodes.data(), 1, nullptr);
  }
  fusions_.clear();
  for (const auto& [members, fusion] : claims) {
    if (fusion) {
      api(fn::EpGraphSupportInfo_AddNodesToFuse, support, members.data(), members.size(), nullptr);
      fusions_.emplace(fusion->node.output(0).name, *fusion);
    } else {
      api(fn::EpGraphSupportInfo_AddSingleNode, support, members[0]);
    }
  }
}

std::vector<Claim> Provider::partition(const OrtGraph* handle) {
  const auto scope = enter();
  session_->model_path = api.get(fn::Graph_GetModelPath, handle);
  session_->source_root = files_.root(session_->model_path);
  const Graph graph(api, handle, files_);
  std::vector<Claim> claims = partitioner_.partition(graph);
  if (const std::string& path = session_->options().partition.plan_file; !path.empty()) {
    if (!graph.parent_type.empty()) return {};
    os::replace_file(path, partitioner_.report());
    fail("ep.spillway.plan_file is set, so the plan was written to ", path, " and no session is opened");
  }
  after_partitioning(partitioner_.weight_bytes());
  return claims;
}

void Provider::compile(const OrtGraph**, const OrtNode** nodes, size_t count, OrtNodeComputeInfo** kernels,
                       OrtNode**) {
  require(refusal_.empty(), refusal_);
  for (size_t i = 0; i < count; ++i) {
    const auto inputs =
        names_of(api, api.list<const OrtValueInfo*>(fn::Node_GetNumInputs, fn::Node_GetInputs, nodes[i]));
    const auto outputs =
        names_of(api, api.list<const OrtValueInfo*>(fn::Node_GetNumOutputs, fn::Node_GetOutputs, nodes[i]));
    const auto first =
        std::ranges::find_if(outputs, [&](const std::string& name) { return fusions_.contains(name); });
    require(first != outputs.end(), "the runtime asks for a group of nodes that Spillway did not fuse");
    kernels[i] = new FusionAdapter(*this, fusions_.at(*first), inputs, outputs);
  }
}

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
  dynamic_entries_.new_turn = dynamic_entries_.prompt = false;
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
