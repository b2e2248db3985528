// What an operator gives the provider, and what the provider gives its kernels.
#pragma once

#include <memory>
#include <span>

#include "base/parallel.h"
#include "cuda/runtime/runtime.h"
#include "ops/node.h"

namespace spillway::ops {

class Session;

enum class Device { cpu, gpu };

struct Tensor {
  void* data = nullptr;
  DType type = DType::undefined;  // undefined where an optional one is left out
  Shape shape;

  explicit operator bool() const { return type != DType::undefined; }
  int64_t bytes() const { return shape.elements() * size_of(type); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// One execution of one node. On the GPU the session's device is current.
class Context {
 public:
  virtual Tensor input(int index) = 0;                       // absent where the node leaves it out
  virtual Tensor output(int index, const Shape& shape) = 0;  // likewise

  // Uninitialized memory of the session's device, aligned to 256 bytes, for this execution alone.
  // On the GPU it is reused in stream order, and a captured graph keeps it.
  virtual void* scratch(int64_t bytes) = 0;

  virtual cuda::Stream stream() = 0;  // GPU only
  virtual cuda::Fault* fault() = 0;   // GPU only
  virtual Parallel& parallel() = 0;   // CPU only

 protected:
  ~Context() = default;
};

inline cuda::Scratch scratch_of(Context& context) {
  return [&context](int64_t bytes) { return context.scratch(bytes); };
}

// The provider puts the node's type and name before the message of whatever a kernel throws.
// Runs of a GPU session take turns; on the CPU device one kernel may run in several threads at once.
class Kernel {
 public:
  virtual void run(Context& context) = 0;
  virtual ~Kernel() = default;
};

// For an operator that some runtime lacks or knows in an older form. Types are left to `check`.
struct Schema {
  std::vector<bool> optional_inputs;  // one entry an input
  // The type of an output, and its shape where that follows from the inputs' declared shapes.
  using Infer = Value (*)(const Node& node);
  Infer infer;
  std::vector<Infer> infer_further;  // for the outputs after the first, none of which is optional
};

struct Operator {
  const char* domain;
  const char* name;
  int first_version = 1, last_version = 0;  // the range of `Node::version`; 0 leaves it open
  bool on_cpu = false, on_gpu = true;

  // On the GPU: inputs and outputs that live in host memory.
  std::vector<int> host_inputs, host_outputs;
  // Pairs of input and output that the runtime should place in one buffer. The kernel copies where it did
  // not.
  std::vector<std::pair<int, int>> aliases;
  std::optional<Schema> schema;

  // Applies the contract while partitioning. Throws Unsupported to decline the node, Error to refuse the
  // model.
  void (*check)(const Node& node, Session& session);
  // Applies the same contract to a claimed node. `node` does not outlive the call.
  std::unique_ptr<Kernel> (*create)(const Node& node, Session& session);
};

std::span<const Operator> operators();

}  // namespace spillway::ops
