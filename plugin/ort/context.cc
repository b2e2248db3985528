#include "ort/context.h"

#include <cstdio>

namespace spillway::ort {
namespace {

thread_local char failed_allocation[256];

bool has(const std::vector<bool>& present, size_t index) { return index < present.size() && present[index]; }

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

KernelContext::~KernelContext() {
  for (void* block : scratch_) memory_.release(block);
}

ops::Tensor KernelContext::input(int index) {
  if (!has(call_.has_input, index)) return {};
  return read(call_.api.get(fn::KernelContext_GetInput, call_.context, index));
}

ops::Tensor KernelContext::output(int index, const ops::Shape& shape) {
  if (!has(call_.has_output, index)) return {};
  return read(call_.api.get(fn::KernelContext_GetOutput, call_.context, index, shape.data(), shape.size()));
}

void* KernelContext::scratch(int64_t bytes) {
  void*& block = scratch_.emplace_back();
  return block = memory_.allocate(bytes);
}

ops::Tensor KernelContext::read(const OrtValue* value) const {
  if (!value) return {};
  int type = 0;
  const int64_t* sizes = nullptr;
  const size_t rank = call_.api.get(fn::GetTensorElementTypeAndShapeDataReference, value, &type, &sizes);
  return {data_of(call_.api, value), static_cast<DType>(type), ops::Shape(sizes, sizes + rank)};
}

}  // namespace spillway::ort
