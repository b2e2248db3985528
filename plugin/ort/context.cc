#include "ort/context.h"

#include <cstdio>

namespace spillway::ort {
namespace {

thread_local char failed_allocation[256];

Port port_at(const std::vector<Port>& ports, size_t index) {
  return index < ports.size() ? ports[index] : Port{};
}

}  // namespace

void note_failed_allocation(Text message) noexcept {
  std::snprintf(failed_allocation, sizeof failed_allocation, "%s", message);
}

void* data_of(const Api& api, const OrtValue* tensor) {
  const void* data = api.get(fn::GetTensorData, tensor);
  if (!data && api.get(fn::GetTensorSizeInBytes, tensor) > 0) {
    fail(*failed_allocation ? failed_allocation : "a tensor has no memory");
  }
  return const_cast<void*>(data);
}

ops::Tensor read_tensor(const Api& api, const OrtValue* value) {
  if (!value) return {};
  int type = 0;
  const int64_t* sizes = nullptr;
  const size_t rank = api.get(fn::GetTensorElementTypeAndShapeDataReference, value, &type, &sizes);
  return {data_of(api, value), static_cast<DType>(type), ops::Shape(sizes, sizes + rank)};
}

KernelContext::~KernelContext() {
  for (void* block : scratch_) memory_.release(block);
}

ops::Tensor KernelContext::input(int index) {
  const Port port = port_at(call_.inputs, index);
  if (port.index < 0) return {};
  ops::Tensor tensor =
      read_tensor(call_.api, call_.api.get(fn::KernelContext_GetInput, call_.context, port.index));
  if (port.flat) tensor.shape = {tensor.shape.elements()};
  return tensor;
}

ops::Tensor KernelContext::output(int index, const ops::Shape& shape) {
  const Port port = port_at(call_.outputs, index);
  if (port.index < 0) return {};
  return read_tensor(call_.api, call_.api.get(fn::KernelContext_GetOutput, call_.context, port.index,
                                              shape.data(), shape.size()));
}

void* KernelContext::scratch(int64_t bytes) {
  void*& block = scratch_.emplace_back();
  return block = memory_.allocate(bytes);
}

}  // namespace spillway::ort
