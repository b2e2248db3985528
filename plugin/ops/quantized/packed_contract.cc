#include "ops/quantized/packed_contract.h"

#include <algorithm>

#include "cpu/packed.h"
#include "cuda/product/packed.h"

namespace spillway::ops {

void require_known_attributes(const Node& node, std::initializer_list<std::string_view> known) {
  for (const std::string& key : node.attribute_names()) {
    require(std::ranges::count(known, key) > 0, "there is no attribute '", key, "'");
  }
}

int64_t required_int(const Node& node, const char* key) {
  const std::optional<int64_t> value = node.int_attribute(key);
  require(value.has_value(), "the attribute ", key, " is missing");
  return *value;
}

void require_inputs(const Node& node, std::initializer_list<const char*> names,
                    const std::vector<bool>& optional) {
  require(node.inputs.size() <= names.size(), "there can be at most ", names.size(), " inputs, not ",
          node.inputs.size());
  for (size_t i = 0; i < names.size(); ++i) {
    require(node.input(i) || optional[i], "the input ", names.begin()[i], " is missing");
  }
}

void require_output(const Node& node, DType type) {
  require(node.outputs.size() == 1, "there must be one output, not ", node.outputs.size());
  const DType declared = node.output(0).type;
  require(declared == type || declared == DType::undefined, "the output must be ", type, ", not ", declared);
}

void require_float(const Value& value, const char* what) {
  require(is_float(value.type), what, " must be float32, float16 or bfloat16, not ", value.type);
}

void require_bytes(const Value& value, const char* what) {
  require(value.type == DType::u8, what, " must be uint8, not ", value.type);
}

void require_shape(const Shape& shape, const Shape& expected, std::string_view what) {
  const auto matches = [](int64_t a, int64_t b) { return a == b || a < 0 || b < 0; };
  require(std::ranges::equal(shape, expected, matches), what, " must have shape ", expected, ", not ", shape);
}

int matrix_side(int64_t size, std::string_view what) {
  require(size > 0 && size <= kMaxMatrixSide, what, " must be from 1 to ", kMaxMatrixSide, ", not ", size);
  return static_cast<int>(size);
}

int matrix_columns(int64_t size, Format format, std::string_view what) {
  const int columns = matrix_side(size, what);
  require(columns % block_elements(format) == 0, what, " must be a multiple of ", block_elements(format),
          ", the block size of ", format, ", not ", columns);
  decline_unless(columns % kGroup == 0, what, " must be a multiple of ", kGroup, ", not ", columns);
  return columns;
}

Format float_format(DType type) {
  return type == DType::f32 ? Format::F32 : type == DType::f16 ? Format::F16 : Format::BF16;
}

int count_rows(const Shape& shape, int width, const char* what) {
  require(!shape.empty() && (shape.back() == width || shape.back() < 0), what, " must have shape [..., ",
          width, "], not ", shape);
  if (std::any_of(shape.begin(), shape.end() - 1, [](int64_t size) { return size < 0; })) return -1;
  return narrow<int>(shape.product(0, shape.rank() - 1), "the number of rows");
}

Value infer_product(const Node& node) {
  Value output{.type = node.input(0).type, .shape = node.input(0).shape};
  if (output.shape && !output.shape->empty()) output.shape->back() = node.int_attribute("N").value_or(-1);
  return output;
}

const uint8_t* aligned_on_gpu(const Tensor& tensor, Context& context) {
  void* data = tensor.data;
  if constexpr (kWithCuda) {
    if (reinterpret_cast<uintptr_t>(data) % cuda::kPackedAlignment != 0) {
      data = context.scratch(tensor.bytes());
      cuda::copy(data, tensor.data, tensor.bytes(), context.stream());
    }
  }
  return static_cast<const uint8_t*>(data);
}

void run_product(DenseProduct product, const Session& session, Context& context) {
  const DType type = product.input.type;
  const uint8_t*& codes = product.weights.planes[kCodes].data = product.codes.as<uint8_t>();
  if (session.device() == Device::cpu) {
    cpu::Precision precision = session.cpu_precision(type);
    precision.quantize_activations &= product.allows_int16;
    cpu::matmul(product.weights, product.input.data, product.output.data, type, product.rows,
                product.activation, precision, context.parallel());
  } else if constexpr (kWithCuda) {
    codes = aligned_on_gpu(product.codes, context);
    cuda::matmul({product.weights, aligned_on_gpu(product.input, context), product.output.data, type,
                  product.rows, product.activation, !session.options().unrounded_weights,
                  product.constant && codes == product.codes.data, product.float_output, product.tactic},
                 context.stream());
  }
}

}  // namespace spillway::ops
