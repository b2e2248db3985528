// The activations that have kernels of their own.
#include "cuda/onnx/elementwise.h"

#include <cmath>

#include "ops/contract/toolkit.h"

namespace spillway::ops {
namespace {

cuda::Elementwise bind_operands(Context& context, const Tensor& a, const Tensor& b) {
  const Broadcast common = broadcast(a.shape, b.shape);
  return {a.data, b.data, context.output(0, common.shape).data, a.type, common.walk};
}

// ONNX's, and com.microsoft's Gelu, BiasGelu and FastGelu.
class Gelu : public Kernel {
 public:
  explicit Gelu(const Node& node) {
    check_types(node, is_float, {1});
    const std::string form = node.string_attribute("approximate").value_or("none");
    require(form == "none" || form == "tanh", "approximate must be none or tanh, got ", form);
    gelu_ = {.approximate = form == "tanh" || node.type == "FastGelu", .biased = bool(node.input(1))};
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), bias = context.input(1);
    require(!bias || (!input.shape.empty() && bias.shape == Shape{input.shape.back()}), "the bias is ",
            bias.shape, " but the input is ", input.shape);
    cuda::gelu(gelu_, bind_operands(context, input, bias ? bias : input), context.stream());
  }

 private:
  cuda::Gelu gelu_;
};

// And ONNX's Swish.
class QuickGelu : public Kernel {
 public:
  explicit QuickGelu(const Node& node)
      : silu_{Activation::Kind::silu,
              node.float_attribute("alpha").value_or(node.type == "Swish" ? 1 : 1.702f)} {
    check_types(node, is_float);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    cuda::swish(silu_, cuda::SwishForm::alone, bind_operands(context, input, input), context.stream());
  }

 private:
  Activation silu_;
};

// Both com.microsoft's and ONNX's, which has only `alpha`.
class SwiGlu : public Kernel {
 public:
  explicit SwiGlu(const Node& node) : broadcasts_(node.int_attribute("broadcast").value_or(0)) {
    check_types(node, is_float, {1});
    const float limit = node.float_attribute("limit").value_or(0);
    silu_ = {
        .kind = Activation::Kind::silu,
        .alpha = node.float_attribute("activation_alpha").value_or(node.float_attribute("alpha").value_or(1)),
        .beta = node.float_attribute("activation_beta").value_or(0),
        .limit = limit > 0 ? limit : INFINITY};
    const bool rounds = node.int_attribute("round_activation").value_or(0) != 0;
    form_ = rounds ? cuda::SwishForm::gated_after_rounding : cuda::SwishForm::gated;
  }

  void run(Context& context) override {
    const Tensor gate = context.input(0), up = context.input(1);
    require(!up || broadcasts_ || up.shape == gate.shape, "gate is ", gate.shape, " but up is ", up.shape);
    cuda::swish(silu_, form_, up ? bind_operands(context, gate, up) : bind_halves(context, gate),
                context.stream());
  }

 private:
  static cuda::Elementwise bind_halves(Context& context, const Tensor& both) {
    Shape shape = both.shape;
    require(!shape.empty() && shape.back() % 2 == 0, "without up, gate's last dimension must be even, got ",
            shape);
    const int64_t half = shape.back() /= 2;
    cuda::Walk walk;
    walk.wrap(half, {1, 1});
    walk.wrap(shape.product(0, shape.rank() - 1), {2 * half, 2 * half});
    return {both.data, both.as<char>() + half * size_of(both.type), context.output(0, shape).data, both.type,
            walk};
  }

  bool broadcasts_;  // where it stands for a Mul
  Activation silu_;
  cuda::SwishForm form_;
};

}  // namespace

void add_elementwise_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<Gelu>({"", "Gelu", 20}));
  for (const char* name : {"Gelu", "BiasGelu", "FastGelu"})
    list.push_back(with_kernel<Gelu>({"com.microsoft", name}));
  list.push_back(with_kernel<QuickGelu>({"com.microsoft", "QuickGelu"}));
  list.push_back(with_kernel<QuickGelu>({"", "Swish", 24}));
  list.push_back(with_kernel<SwiGlu>({"com.microsoft", "SwiGLU"}));
  list.push_back(with_kernel<SwiGlu>({"", "SwiGLU", 28}));
}

}  // namespace spillway::ops
