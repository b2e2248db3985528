// The GPU's operators around the quantized ones, and what their contracts share.
#pragma once

#include <initializer_list>
#include <string_view>

#include "cuda/runtime/walk.h"
#include "ops/session.h"

namespace spillway::ops {

Operator group_query_attention();
Operator paged_attention();
Operator spelled_out_attention();
void add_causal_conv_operators(std::vector<Operator>& list);
void add_dense_attention_operators(std::vector<Operator>& list);
void add_elementwise_operators(std::vector<Operator>& list);
void add_matmul_operators(std::vector<Operator>& list);
void add_norm_operators(std::vector<Operator>& list);
void add_packed_attention_operators(std::vector<Operator>& list);
void add_recurrence_operators(std::vector<Operator>& list);
void add_reducing_operators(std::vector<Operator>& list);
void add_rotary_operators(std::vector<Operator>& list);
void add_shared_expert_operators(std::vector<Operator>& list);

// Logs the instruction set of the CPU kernels, and so reports a bad SPILLWAY_CPU_ISA at session creation.
void announce_cpu_kernels(const Node& node, const Session& session);

// The constructor takes the node, and may take the session too.
template <class K>
std::unique_ptr<K> make_kernel(const Node& node, Session& session) {
  if constexpr (std::is_constructible_v<K, const Node&, Session&>) {
    return std::make_unique<K>(node, session);
  } else {
    return std::make_unique<K>(node);
  }
}

// Completes `entry` for a kernel whose constructor applies the contract to the node. One that is a dense
// product has `weights()`, and is given its `tactics`.
template <class K>
Operator with_kernel(Operator entry) {
  if (!entry.check) entry.check = [](const Node& node, Session& session) { make_kernel<K>(node, session); };
  entry.create = [](const Node& node, Session& session) -> std::unique_ptr<Kernel> {
    if (session.device() == Device::cpu) announce_cpu_kernels(node, session);
    auto kernel = make_kernel<K>(node, session);
    if constexpr (requires { kernel->tactics; })
      kernel->tactics = session.tactics_of(kernel->weights(), node.input(0).type);
    return kernel;
  };
  return entry;
}

// Declines the node unless its first input's type is `supported` and the `others`, where present, share it.
void check_types(const Node& node, bool (*supported)(DType), std::initializer_list<int> others = {});

// Contributed operators grow with each release of the runtime. A node that uses more than we know is
// declined.
void decline_extensions(const Node& node, size_t inputs, size_t outputs,
                        std::initializer_list<std::string_view> attributes);

// An attribute that is 0 or 1.
bool flag(const Node& node, const char* name, bool otherwise = false);

int ranged_attribute(const Node& node, const char* name, int fallback, int least, int most);

// The place of a string attribute among `words`, of which the first is the default.
int choice(const Node& node, const char* name, const std::vector<std::string_view>& words);

// The same, as the value that stands beside the word.
template <class T>
T choice(const Node& node, const char* name, std::initializer_list<std::pair<const char*, T>> choices) {
  std::vector<std::string_view> words;
  for (const auto& pair : choices) words.push_back(pair.first);
  return choices.begin()[choice(node, name, words)].second;
}

// Null for an absent tensor.
void* data_of(const Tensor& tensor, const char* name, const Shape& shape);

template <class T = void>
T* input_data(Context& context, int index, const char* name, const Shape& shape) {
  return static_cast<T*>(data_of(context.input(index), name, shape));
}

inline bool is_sized(DType type) { return size_of(type) > 0; }

// These count a negative axis or index from the back.
int resolve_axis(int64_t axis, int rank);
std::vector<int> resolve_axes(const std::vector<int64_t>& axes, int rank);  // each at most once
int64_t clamp_index(int64_t index, int64_t size, int64_t least, int64_t most);

int limited(int64_t value, int least, int most, const char* what);

// The values of an int32 or int64 host input; none if it is absent.
Shape host_integers(const Tensor& tensor);

// NumPy's rule: the common shape, and the walk over it in two dense operands.
struct Broadcast {
  Shape shape;
  cuda::Walk walk;
};

Broadcast broadcast(const Shape& a, const Shape& b);

}  // namespace spillway::ops
