#include "ort/partition.h"

#include <algorithm>

namespace spillway::ort {
namespace {

constexpr Text kExpertOperators[] = {"MoEPacked", "BlockQuantizedMoE", "QMoE", "MoE"};
constexpr int64_t kLargestShapeConstant = 64;  // elements

const ops::Operator* find_operator(const GraphNode& node, ops::Device device) {
  for (const ops::Operator& op : ops::operators()) {
    if (node.type == op.name && node.domain == op.domain && runs_on(op, device) &&
        node.version >= op.first_version && (op.last_version == 0 || node.version <= op.last_version)) {
      return &op;
    }
  }
  return nullptr;
}

bool is_index(DType type) { return type == DType::i64 || type == DType::i32 || type == DType::boolean; }

}  // namespace

bool runs_on(const ops::Operator& op, ops::Device device) {
  return device == ops::Device::cpu ? op.on_cpu : op.on_gpu;
}

bool Partitioner::claim(const GraphNode& node) {
  const ops::Operator* op = find_operator(node, session_.device());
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
    op->check(node, session_);
  } catch (const Unsupported& reason) {
    // On the CPU, the runtime's own kernel can stand in for a standard operator at no cost in copies.
    const bool harmless = session_.device() == ops::Device::cpu && !op->schema;
    decline(node, harmless ? Severity::info : Severity::warning, reason.what());
    return false;
  } catch (const Error& error) {
    fail(describe(node), ": ", error.what());
  }
  if (std::ranges::count(kExpertOperators, node.type)) experts_.insert(node.output(0).name);
  if (cpu_fallback_ && session_.device() == ops::Device::gpu) {
    for (const int index : op->host_outputs) shapes_.insert(node.output(index).name);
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

void Partitioner::decline(const ops::Node& node, Severity severity, const std::string& reason) {
  if (session_.options().mode == Options::Mode::required && std::ranges::count(kExpertOperators, node.type)) {
    fail("session.moe.offload.mode is required, but ", describe(node), " cannot be offloaded: ", reason);
  }
  const std::string message = concat("declined ", describe(node), ": ", reason);
  if (declined_.insert(message).second) session_.log()(severity, message);
}

}  // namespace spillway::ort
