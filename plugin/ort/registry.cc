#include "ort/registry.h"

#include "ort/control_flow.h"
#include "ort/gpu_transfer.h"

namespace spillway::ort {

std::span<const ops::Operator> registry() {
  static const auto all = [] {
    std::vector<ops::Operator> list(ops::operators().begin(), ops::operators().end());
    if constexpr (kWithCuda) {
      add_host_copies(list);
      add_control_flow(list);
    }
    return list;
  }();
  return all;
}

bool runs_on(const ops::Operator& op, ops::Device device) {
  return device == ops::Device::cpu ? op.on_cpu : op.on_gpu;
}

const ops::Operator* find_operator(std::string_view domain, const ops::Node& node, ops::Device device) {
  for (const ops::Operator& op : registry()) {
    if (node.type == op.name && domain == op.domain && runs_on(op, device) &&
        node.version >= op.first_version && (op.last_version == 0 || node.version <= op.last_version)) {
      return &op;
    }
  }
  return nullptr;
}

}  // namespace spillway::ort
