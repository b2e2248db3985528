// The operators on packed weights, and the rules that they share.
#pragma once

#include <initializer_list>
#include <string_view>

#include "formats/experts.h"
#include "ops/contract/toolkit.h"

namespace spillway::ops {

Operator gather_packed();
Operator matmul_packed();
Operator moe_packed();
Operator block_quantized_moe();
Operator experts();
Operator experts_with_shared();
Operator gather_block_quantized();
Operator matmul_nbits();
Operator moe();
Operator qmoe();
Operator group_router();
Operator linear();

// The most rows or columns of one weight matrix.
inline constexpr int kMaxMatrixSide = 1 << 24;

void require_known_attributes(const Node& node, std::initializer_list<std::string_view> known);
int64_t required_int(const Node& node, const char* key);

// `names` has one entry for each input that the operator can take; those in `optional` may be absent.
void require_inputs(const Node& node, std::initializer_list<const char*> names,
                    const std::vector<bool>& optional);
void require_output(const Node& node, DType type);
void require_float(const Value& value, const char* what);
void require_bytes(const Value& value, const char* what);

// A dimension that is negative, in either shape, matches any.
void require_shape(const Shape& shape, const Shape& expected, std::string_view what);

int matrix_side(int64_t size, std::string_view what);

// The same for the length of a row, which must also be whole blocks of the format and whole groups.
int matrix_columns(int64_t size, Format format, std::string_view what);

Format float_format(DType type);

// How many rows of `width` there are in [..., width]; negative if a leading dimension is not known.
int count_rows(const Shape& shape, int width, const char* what);

// The output of a product: its first input, with the attribute N as the last dimension.
Value infer_product(const Node& node);

// The tensor's data, or a copy in scratch memory where it lacks the alignment that the GPU's kernels need.
const uint8_t* aligned_on_gpu(const Tensor& tensor, Context& context);

// output = activation(input * weights^T * factor + bias), on either device.
struct DenseProduct {
  Bank weights;  // of one expert, with all its planes but the codes
  Tensor codes, input, output;
  int rows;
  Activation activation;
  bool constant;  // whether the codes, scales and zero points are
  Tactic tactic;
  bool allows_int16 = true;
  bool float_output = false;  // on the GPU, for any type of input; there is then no activation
};

void run_product(DenseProduct product, const Session& session, Context& context);

}  // namespace spillway::ops
