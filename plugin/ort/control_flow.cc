#include "ort/control_flow.h"

#include "ort/context.h"
#include "ort/nodes.h"
#include "ort/registry.h"

namespace spillway::ort {
namespace {

void check(const ops::Node& node, ops::Session&) {
  for (const auto* values : {&node.inputs, &node.outputs}) {
    for (const ops::Value& value : *values)
      decline_unless(!value || size_of(value.type) > 0, value.name, " is not a tensor of numbers");
  }
}

template <class Table>
struct Helper : Table, ControlFlowHost {
  explicit Helper(ControlFlowHost host) : Table{kNewestVersion}, ControlFlowHost(std::move(host)) {}
};

struct LoopHelper : Helper<OrtLoopKernelHelper> {
  explicit LoopHelper(ControlFlowHost host) : Helper(std::move(host)) {
    Release = [](OrtLoopKernelHelper* self) { delete static_cast<LoopHelper*>(self); };
    connect<&LoopHelper::concatenate>(ConcatOutput);
  }

  void concatenate(void* given, const OrtValue* const* steps, size_t count, void* output, size_t bytes) {
    require(output || bytes == 0, "out of device memory for an output of Loop");
    const cuda::DeviceScope scope(ordinal);
    const size_t each = count > 0 ? bytes / count : 0;
    for (size_t i = 0; i < count; ++i) {
      require(api.get(fn::GetTensorSizeInBytes, steps[i]) == each, "an output of Loop changes size in step ",
              i);
      cuda::copy(static_cast<uint8_t*>(output) + i * each, data_of(api, steps[i]), each,
                 given ? static_cast<cuda::Stream>(given) : stream);
    }
  }
};

// One input, and an output that exists already.
struct TransposeContext final : ops::Context {
  TransposeContext(ops::Tensor source, ops::Tensor target, cuda::Stream given)
      : from(std::move(source)), to(std::move(target)), on(given) {}

  ops::Tensor input(int) override { return from; }
  ops::Tensor output(int, const ops::Shape& shape) override {
    require(shape == to.shape, "Scan transposes to ", shape, ", but has room for ", to.shape);
    return to;
  }
  void* scratch(int64_t) override { fail("Scan has no scratch space"); }
  cuda::Stream stream() override { return on; }
  cuda::Fault* fault() override { return nullptr; }
  Parallel& parallel() override { fail("this device has no thread pool"); }

  ops::Tensor from, to;
  cuda::Stream on;
};

struct ScanHelper : Helper<OrtScanKernelHelper> {
  explicit ScanHelper(ControlFlowHost host) : Helper(std::move(host)) {
    Release = [](OrtScanKernelHelper* self) { delete static_cast<ScanHelper*>(self); };
    connect<&ScanHelper::transpose>(Transpose);
  }

  void transpose(const size_t* order, size_t rank, const OrtValue* from, OrtSyncStream* given, OrtValue* to) {
    const cuda::DeviceScope scope(ordinal);
    TransposeContext context(
        read_tensor(api, from), read_tensor(api, to),
        given ? static_cast<cuda::Stream>(api(fn::SyncStream_GetHandle, given)) : stream);
    MadeNode node;
    node.set("Transpose", {{"scanned", context.from.type}},
             {{"perm", std::vector<int64_t>(order, order + rank)}});
    node.outputs = node.inputs;
    find_operator("", node, ops::Device::gpu)->create(node, session)->run(context);
  }
};

// The runtime owns the helper once it has made the kernel.
template <class H, class Create>
OrtKernelImpl* create_with(Create create, const OrtKernelInfo* info, ControlFlowHost host) {
  auto helper = std::make_unique<H>(host);
  OrtKernelImpl* kernel = host.api.get(create, info, helper.get());
  helper.release();
  return kernel;
}

}  // namespace

void add_control_flow(std::vector<ops::Operator>& list) {
  list.push_back({.domain = "", .name = "If", .host_inputs = {0}, .check = check});
  list.push_back({.domain = "", .name = "Loop", .host_inputs = {0, 1}, .check = check});
  list.push_back({.domain = "", .name = "Scan", .first_version = 9, .check = check});
}

OrtKernelImpl* create_control_flow(const ops::Operator& op, const OrtKernelInfo* info, ControlFlowHost host) {
  const std::string_view name = op.name;
  if (name == "Loop") return create_with<LoopHelper>(fn::CreateLoopKernel, info, host);
  if (name == "Scan") return create_with<ScanHelper>(fn::CreateScanKernel, info, host);
  return host.api.get(fn::CreateIfKernel, info);
}

}  // namespace spillway::ort
