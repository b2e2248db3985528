// Arithmetic, Cast and the activations.
#include "cuda/elementwise.h"

#include <cmath>

#include "ops/decoder.h"

namespace spillway::ops {
namespace {

bool is_number(DType type) { return is_float(type) || type == DType::i32 || type == DType::i64; }

cuda::Elementwise bind_operands(Context& context, const Tensor& a, const Tensor& b) {
  const Broadcast common = broadcast(a.shape, b.shape);
  return {a.data, b.data, context.output(0, common.shape).data, a.type, common.walk};
}

template <cuda::Formula kFormula, int kInputs, bool kIntegers>
class Arithmetic : public Kernel {
 public:
  explicit Arithmetic(const Node& node) { check_types(node, kIntegers ? is_number : is_float, {1}); }

  void run(Context& context) override {
    const auto problem = bind_operands(context, context.input(0), context.input(kInputs - 1));
    cuda::evaluate(kFormula, problem, context.fault(), context.stream());
  }
};

// `saturate` and `round_mode` concern only the 8-bit floats, which are declined.
class Cast : public Kernel {
 public:
  explicit Cast(const Node& node) : to_(node.output(0).type) {
    check_types(node, is_number);
    decline_unless(is_number(to_), "there is no GPU kernel for a cast to ", to_);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    cuda::cast(bind_operands(context, input, input), to_, context.stream());
  }

 private:
  DType to_;
};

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

class QuickGelu : public Kernel {
 public:
  explicit QuickGelu(const Node& node)
      : swish_{.alpha = node.float_attribute("alpha").value_or(1.702f), .limit = INFINITY} {
    check_types(node, is_float);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    cuda::swish(swish_, bind_operands(context, input, input), context.stream());
  }

 private:
  cuda::Swish swish_;
};

// Both com.microsoft's and ONNX's, which has only `alpha`.
class SwiGlu : public Kernel {
 public:
  explicit SwiGlu(const Node& node) {
    check_types(node, is_float, {1});
    const float limit = node.float_attribute("limit").value_or(0);
    swish_ = {
        .alpha = node.float_attribute("activation_alpha").value_or(node.float_attribute("alpha").value_or(1)),
        .beta = node.float_attribute("activation_beta").value_or(0),
        .limit = limit > 0 ? limit : INFINITY,
        .gated = true,
        .round = node.int_attribute("round_activation").value_or(0) != 0};
  }

  void run(Context& context) override {
    const Tensor gate = context.input(0), up = context.input(1);
    require(!up || up.shape == gate.shape, "gate is ", gate.shape, " but up is ", up.shape);
    cuda::swish(swish_, up ? bind_operands(context, gate, up) : bind_halves(context, gate), context.stream());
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

  cuda::Swish swish_;
};

}  // namespace

void add_elementwise_operators(std::vector<Operator>& list) {
#define SPILLWAY_ENTRY(name, opset, inputs, integers, formula) \
  list.push_back(with_kernel<Arithmetic<cuda::Formula::name, inputs, integers>>({"", #name, opset}));
  SPILLWAY_FORMULAS(SPILLWAY_ENTRY)
#undef SPILLWAY_ENTRY
  list.push_back(with_kernel<Cast>({"", "Cast", 6}));
  list.push_back(with_kernel<Gelu>({"", "Gelu", 20}));
  for (const char* name : {"Gelu", "BiasGelu", "FastGelu"})
    list.push_back(with_kernel<Gelu>({"com.microsoft", name}));
  list.push_back(with_kernel<QuickGelu>({"com.microsoft", "QuickGelu"}));
  list.push_back(with_kernel<SwiGlu>({"com.microsoft", "SwiGLU"}));
  list.push_back(with_kernel<SwiGlu>({"", "SwiGLU", 28}));
}

}  // namespace spillway::ops
