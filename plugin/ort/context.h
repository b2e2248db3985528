// The part of ops::Context that both devices share.
#pragma once

#include "base/arena.h"
#include "ops/operator.h"
#include "ort/api.h"

namespace spillway::ort {

// Which of the runtime's inputs or outputs is one of a kernel's. They differ where nodes are fused.
struct Port {
  int index = -1;     // where it is left out
  bool flat = false;  // the kernel sees one dimension
};

// One execution of a kernel, as the runtime asks for it.
struct Call {
  const Api& api;
  OrtKernelContext* context;
  const std::string& label;
  const std::vector<Port>&inputs, &outputs;
};

// The runtime does not check what an allocator returns, so a failure is kept here, for each thread,
// until the tensor without memory reaches a kernel or a copy.
void note_failed_allocation(Text message) noexcept;

// Throws if the tensor should have memory and has none.
void* data_of(const Api& api, const OrtValue* tensor);

ops::Tensor read_tensor(const Api& api, const OrtValue* value);  // absent for null

class KernelContext : public ops::Context {
 public:
  ops::Tensor input(int index) override;
  ops::Tensor output(int index, const ops::Shape& shape) override;
  void* scratch(int64_t bytes) override;

  cuda::Stream stream() override { return nullptr; }
  cuda::Fault* fault() override { return nullptr; }
  Parallel& parallel() override { fail("this device has no thread pool"); }

 protected:
  KernelContext(const Call& call, Memory& memory) : call_(call), memory_(memory) {}
  ~KernelContext();

  const Call& call_;

 private:
  Memory& memory_;
  std::vector<void*> scratch_;
};

}  // namespace spillway::ort
