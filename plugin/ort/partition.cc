#include "ort/partition.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "ort/registry.h"

namespace spillway::ort {
namespace {

constexpr Text kExpertOperators[] = {"MoEPacked", "BlockQuantizedMoE", "QMoE", "MoE"};
constexpr int64_t kLargestShapeConstant = 64;  // elements

bool has_experts(const ops::Node& node) { return std::ranges::count(kExpertOperators, node.type); }
bool is_index(DType type) { return type == DType::i64 || type == DType::i32 || type == DType::boolean; }

// The runtime would give the kernel the same copy of the value for both inputs.
void decline_two_places(const ops::Node& node, const ops::Operator& op) {
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    if (!node.inputs[i] || std::ranges::count(op.host_inputs, i)) continue;
    for (const int on_host : op.host_inputs) {
      decline_unless(node.input(on_host).name != node.inputs[i].name, node.inputs[i].name,
                     " would be read both on the host and on the GPU");
    }
  }
}

std::string mebibytes(double bytes, int width = 0) {
  return concat(std::fixed, std::setprecision(1), std::setw(width), bytes / (1 << 20), " MiB");
}

std::string open_input_note(const std::set<std::string>& inputs) {
  return concat("the open dimensions of ", *inputs.begin(), inputs.size() > 1 ? " and other inputs" : "",
                " count as 1; give the largest shapes in session.max_shape_override");
}

}  // namespace

Partitioner::Partitioner(ops::Session& session, std::string provider_name, bool cpu_fallback)
    : session_(session),
      provider_name_(std::move(provider_name)),
      cpu_fallback_(cpu_fallback),
      capacity_(session.options()) {}

std::vector<Claim> Partitioner::partition(const Graph& graph) {
  const bool on_gpu = session_.device() == ops::Device::gpu;
  rows_[graph_key_ = graph.key].clear();
  overflow_.clear();
  if (on_gpu) capacity_.begin(graph), check_inputs(graph);
  // A loop counts and tests on the host.
  if (on_gpu && cpu_fallback_ && graph.parent_type == "Loop" && graph.inputs.size() >= 2)
    shapes_.insert({graph.inputs[0], graph.inputs[1]});

  const std::vector<Fusion> fusions = find_fusions(graph, session_);
  std::map<int, const Fusion*> fused;
  for (const Fusion& fusion : fusions) {
    for (const int member : fusion.members) fused[member] = &fusion;
  }
  std::vector<Claim> claims;
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const GraphNode& node = graph.nodes[position];
    if (const auto found = fused.find(position); found != fused.end()) {
      const Fusion& fusion = *found->second;
      if (position != *fusion.members.rbegin() || !fits(position, fusion.node, fusion.op, false)) continue;
      claims.push_back({{}, fusion});
      for (const int member : fusion.members) claims.back().nodes.push_back(graph.nodes[member].handle);
      rows_[graph_key_].back() += concat(", fused from ", fusion.members.size(), " nodes");
      log_once(Severity::info,
               concat("fused ", fusion.members.size(), " nodes into ", describe(fusion.node)));
    } else if (const bool ours = node.provider == provider_name_; ours || node.provider.empty()) {
      const ops::Operator* op = find_operator(node.domain, node, session_.device());
      if (!(ours || supports(node, op)) || (on_gpu && !fits(position, node, op, ours)) || !op) continue;
      claims.push_back({{node.handle}});
      if (has_experts(node)) experts_.insert(node.output(0).name);
      if (!on_gpu || !cpu_fallback_) continue;
      for (const int index : op->host_outputs) shapes_.insert(node.output(index).name);
    }
  }
  return claims;
}

bool Partitioner::supports(const ops::Node& node, const ops::Operator* op) {
  if (is_shape_arithmetic(node, op)) {
    for (const ops::Value& output : node.outputs) shapes_.insert(output.name);
    decline(node, Severity::info, "arithmetic on shapes is quicker on the host");
    return false;
  }
  if (!op) {
    decline(node, Severity::info, concat("this device has no kernel for version ", node.version, " of it"));
    return false;
  }
  try {
    if (session_.device() == ops::Device::gpu) decline_two_places(node, *op);
    op->check(node, session_);
  } catch (const Unsupported& reason) {
    // On the CPU, the runtime's own kernel can stand in for a standard operator at no cost in copies.
    const bool harmless = session_.device() == ops::Device::cpu && !op->schema;
    decline(node, harmless ? Severity::info : Severity::warning, reason.what());
    return false;
  } catch (const Error& error) {
    // The runtime's own kernels take some nodes that our contracts hold to be wrong. They have the last word.
    if (!cpu_fallback_ || op->schema) fail(describe(node), ": ", error.what());
    decline(node, Severity::warning, error.what());
    return false;
  }
  return true;
}

// On the GPU such a node would need a copy to the device and one back, and neither can be in a CUDA graph.
bool Partitioner::is_shape_arithmetic(const ops::Node& node, const ops::Operator* op) const {
  bool needs_upload = false;
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    const ops::Value& input = node.inputs[i];
    if (!input) continue;
    if (shapes_.contains(input.name)) {
      needs_upload |= !op || std::ranges::count(op->host_inputs, i) == 0;
    } else if (!input.constant || !input.shape || input.shape->elements() > kLargestShapeConstant) {
      return false;
    }
  }
  return needs_upload && is_index(node.output(0).type);
}

// The GPU gets one stretch of the graph, so that activations cross once. A first node that is too large, such
// as an embedding, does not end it. A node that an earlier pass gave us is `settled`.
bool Partitioner::fits(int position, const ops::Node& node, const ops::Operator* op, bool settled) {
  if (!settled && !overflow_.empty()) {
    decline(node, Severity::info, "it comes after " + overflow_);
    return false;
  }
  const int64_t bytes = session_.options().partition.bytes;
  const double limit = settled || bytes == INT64_MAX ? INFINITY : bytes;
  const Capacity::Use before = capacity_.use(),
                      use = capacity_.take(position, node, op, has_experts(node), limit);
  if (use.total() > limit) {
    decline(node, Severity::warning,
            concat("with it the GPU would need ", mebibytes(use.total()), ", and the limit is ",
                   mebibytes(limit)));
    if (before.total() > 0) overflow_ = describe(node) + ", which does not fit";
    return false;
  }
  rows_[graph_key_].push_back(concat("GPU", mebibytes(use.total(), 11), "  ", describe(node)));
  return true;
}

void Partitioner::decline(const ops::Node& node, Severity severity, const std::string& reason) {
  if (session_.options().mode == Options::Mode::required && has_experts(node)) {
    fail("session.moe.offload.mode is required, but ", describe(node), " cannot be offloaded: ", reason);
  }
  rows_[graph_key_].push_back(concat(std::left, std::setw(20), "CPU", describe(node), ": ", reason));
  log_once(severity, concat("declined ", describe(node), ": ", reason));
}

void Partitioner::check_inputs(const Graph& graph) {
  const Options::Partition& wanted = session_.options().partition;
  if (wanted.bytes == INT64_MAX || !graph.parent_type.empty()) return;
  for (const auto& [name, shape] : wanted.input_shapes) {
    require(std::ranges::count(graph.inputs, name), "session.max_shape_override names ", name,
            ", which is not an input of the model");
  }
  if (!capacity_.open_inputs().empty()) log_once(Severity::warning, open_input_note(capacity_.open_inputs()));
}

void Partitioner::log_once(Severity severity, const std::string& message) {
  if (logged_.insert(message).second) session_.log()(severity, message);
}

std::string Partitioner::report() const {
  std::string text;
  int on_gpu = 0, on_cpu = 0;
  for (const auto& [graph, rows] : rows_) {
    if (!graph.empty()) text += concat("\nIn ", graph, "\n");
    for (const std::string& row : rows) text += row + "\n", ++(row.starts_with("GPU") ? on_gpu : on_cpu);
  }
  const Capacity::Use use = capacity_.use();
  text += concat("\nNodes: ", on_gpu, " on the GPU, ", on_cpu,
                 " on the CPU\nGPU memory: ", mebibytes(use.weights), " of weights and inputs, ",
                 mebibytes(use.working), " of activations and workspace\n");
  if (!capacity_.open_inputs().empty())
    text += concat("Note: ", open_input_note(capacity_.open_inputs()), "\n");
  return text;
}

}  // namespace spillway::ort
