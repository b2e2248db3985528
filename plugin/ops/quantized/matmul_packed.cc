// com.microsoft::MatMulPacked: Y = activation(A * B^T * global_scale) with B packed.
#include "ops/quantized/packed_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

const std::vector<bool> kOptionalInputs = {false, false, true};

Activation read_activation(const Node& node) {
  const std::string name = node.string_attribute("activation_type").value_or("none");
  if (name == "relu2" || name == "relu_squared") return {Activation::Kind::relu2};
  if (name == "silu") return {Activation::Kind::silu};
  require(name == "none", "activation_type must be none, relu2, relu_squared or silu, not '", name, "'");
  return {};
}

class MatMulPacked final : public Kernel {
 public:
  MatMulPacked(const Node& node, const Session& session)
      : session_(session), activation_(read_activation(node)), constant_(node.input(1).constant) {
    weights_.format = format_from_id(required_int(node, "packed_type"), "packed_type");
    weights_.rows = matrix_side(required_int(node, "N"), "N");
    weights_.columns = matrix_columns(required_int(node, "K"), weights_.format, "K");

    require_inputs(node, {"A", "B", "global_scale"}, kOptionalInputs);
    const Value &input = node.input(0), &weights = node.input(1);
    require_float(input, "A");
    require_bytes(weights, "B");
    if (const Value& scale = node.input(2)) {
      require(weights_.format == Format::NVFP4, "global_scale belongs to NVFP4 weights, but B is ",
              weights_.format);
      require(scale.type == DType::f32, "global_scale must be float32, not ", scale.type);
      if (scale.constant && scale.shape) check_scale(*scale.shape);
    }
    if (input.shape) count_rows(*input.shape, weights_.columns, "A");
    if (weights.shape) check_weights(*weights.shape);
    require_output(node, input.type);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), packed = context.input(1), scale = context.input(2);
    const int rows = count_rows(input.shape, weights_.columns, "A");
    check_weights(packed.shape);
    if (scale) check_scale(scale.shape);
    Shape shape = input.shape;
    shape.back() = weights_.rows;
    const Tensor output = context.output(0, shape);
    if (rows == 0) return;
    Bank weights = weights_;
    weights.factor.data = scale.as<uint8_t>();
    run_product({weights, packed, input, output, rows, activation_, constant_, tactic_for(tactics, rows)},
                session_, context);
  }

  const Bank& weights() const { return weights_; }
  Tactics tactics{};

 private:
  static void check_scale(const Shape& shape) {
    require(shape.elements() == 1, "global_scale must be one number, but its shape is ", shape);
  }

  void check_weights(const Shape& shape) const {
    require_shape(shape, {weights_.rows, weights_.row_bytes()}, "B");
  }

  const Session& session_;
  Activation activation_;
  bool constant_;  // whether the weights are
  Bank weights_;   // without data
};

}  // namespace

Operator matmul_packed() {
  return with_kernel<MatMulPacked>({.domain = "com.microsoft",
                                    .name = "MatMulPacked",
                                    .on_cpu = true,
                                    .schema = Schema{kOptionalInputs, infer_product},
                                    .check = [](const Node& node, Session& session) {
                                      require_known_attributes(node,
                                                               {"packed_type", "K", "N", "activation_type"});
                                      MatMulPacked{node, session};
                                    }});
}

}  // namespace spillway::ops
