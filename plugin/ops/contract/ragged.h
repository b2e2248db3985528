// The operators of ai.spillway from which the Python package writes a model's graph, and what they share.
// They run on both devices: in float32 on the CPU, and in a half type on the GPU. Activations are
// [tokens, width], with the tokens of a ragged batch one sequence after the other.
#pragma once

#include "ops/contract/toolkit.h"
#include "problems/recurrent.h"

namespace spillway::ops {

Operator route_scores();
void add_cached_attention_operators(std::vector<Operator>& list);
void add_dense_product_operators(std::vector<Operator>& list);
void add_entry_operators(std::vector<Operator>& list);
void add_residual_operators(std::vector<Operator>& list);
void add_slot_operators(std::vector<Operator>& list);
void add_stream_operators(std::vector<Operator>& list);

// An entry for `operators`. `optional_inputs` has one mark an input.
template <class K>
Operator ragged_operator(const char* name, std::vector<bool> optional_inputs, Schema::Infer infer,
                         std::vector<Schema::Infer> infer_further = {}) {
  return with_kernel<K>({.domain = "ai.spillway",
                         .name = name,
                         .on_cpu = true,
                         .schema = Schema{std::move(optional_inputs), infer, std::move(infer_further)}});
}

// For shape inference: [the first input's rows, width].
Value rows_of(const Node& node, DType type, int64_t width);

// Refuses a type of activations that the session's device does not run.
DType activation_type(DType type, const Session& session);
DType type_attribute(const Node& node, const char* name);
// Each of these inputs that is present has this type.
void require_type(const Node& node, DType type, std::initializer_list<int> inputs);

// The rows of a matrix [rows, any].
int rows_in(const Tensor& tensor, const char* name);

// Checks that `states`, [slots, any], has room for so many floats from `offset` on, and points `slots` there.
void bind_states(const Tensor& states, int offset, int64_t floats, problems::Slots& slots);

// Which columns of an input are meant, so that one product can serve several nodes. The attribute is
// [first, groups, size, step]: `groups` runs of `size` columns, `step` apart.
struct Columns {
  int first, groups, size, step;

  Columns(const Node& node, const char* attribute);
  int width() const { return groups * size; }
  problems::View in(const Tensor& tensor, int rows, const char* name) const;
};

}  // namespace spillway::ops
