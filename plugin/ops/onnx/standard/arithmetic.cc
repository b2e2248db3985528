// The operators of the table of formulas, and those that come down to one of its lines.
#include <algorithm>
#include <array>
#include <cfloat>
#include <variant>

#include "cuda/onnx/elementwise.h"
#include "ops/onnx/standard/contract.h"
#include "ops/onnx/standard/list.h"

namespace spillway::ops {
namespace {

using cuda::Formula;

// An attribute that a formula reads as a number.
struct Attribute {
  const char* key = nullptr;
  std::variant<float, int, const char*> fallback;
  const char* other_word = nullptr;  // of a string: this is 1, and the fallback 0

  float read(const Node& node) const {
    if (!key) return 0;
    if (other_word) return choice<int>(node, key, {{std::get<const char*>(fallback), 0}, {other_word, 1}});
    if (const int* number = std::get_if<int>(&fallback))
      return node.int_attribute(key).value_or(*number) != 0;
    return node.float_attribute(key).value_or(std::get<float>(fallback));
  }
};

struct Line {
  const char* name;
  int first_version;
  Formula formula;
  size_t inputs;
  cuda::TypeSet types;
  Attribute attributes[2];
};

constexpr Line kTable[] = {
#define SPILLWAY_LINE(name, opset, inputs, types, formula, ...) \
  {#name, opset, Formula::name, inputs, cuda::types, {__VA_ARGS__}},
    SPILLWAY_DIRECT_FORMULAS(SPILLWAY_LINE) SPILLWAY_GENERAL_FORMULAS(SPILLWAY_LINE)
#undef SPILLWAY_LINE
};

// By a direct kernel where there is one.
void evaluate(Context& context, Formula formula, const Tensor& output, std::span<const Tensor> inputs,
              cuda::Constants constants = {}) {
  const Tensor &a = inputs.front(), &b = inputs.back();
  if (const Broadcast common = broadcast(a.shape, b.shape);
      a.type == b.type && common.shape == output.shape) {
    const cuda::Elementwise problem{a.data, b.data, output.data, a.type, common.walk};
    if (formula == Formula::Cast && cuda::has(cuda::kDirectTypes, a.type) &&
        cuda::has(cuda::kDirectTypes, output.type)) {
      return cuda::cast(problem, output.type, context.stream());
    }
    if (cuda::is_direct(formula, problem))
      return cuda::evaluate(formula, problem, context.fault(), context.stream());
  }
  map(context, formula, output, std::vector<Window>(inputs.begin(), inputs.end()), constants);
}

class Arithmetic : public Kernel {
 public:
  explicit Arithmetic(const Node& node)
      : line_(*std::ranges::find(kTable, node.type, &Line::name)),
        inputs_(node.inputs.size()),
        constants_{line_.attributes[0].read(node), line_.attributes[1].read(node)} {
    for (const Value& input : node.inputs) {
      require(bool(input), "an input is left out");
      check_type(input, line_.types);
    }
  }

  void run(Context& context) override {
    std::vector<Tensor> inputs;
    Shape shape;
    for (size_t i = 0; i < inputs_; ++i) {
      inputs.push_back(context.input(i));
      shape = i == 0 ? inputs[i].shape : common_shape(shape, inputs[i].shape);
    }
    const Tensor output = checked_output(context, shape);
    if (inputs_ < line_.inputs) return copy_whole(context, output, inputs[0]);
    evaluate(context, line_.formula, output, std::span(inputs).first(line_.inputs), constants_);
    for (size_t i = line_.inputs; i < inputs_; ++i)
      evaluate(context, line_.formula, output, std::array{output, inputs[i]});
  }

 private:
  const Line& line_;
  size_t inputs_;
  cuda::Constants constants_;
};

// `saturate` and `round_mode` concern only the 8-bit floats, which are declined.
class Cast : public Kernel {
 public:
  explicit Cast(const Node& node) {
    check_type(node.input(0), cuda::kAnyType);
    check_type(node.output(0), cuda::kAnyType);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    evaluate(context, Formula::Cast, context.output(0, input.shape), {&input, 1});
  }
};

class Clip : public Kernel {
 public:
  explicit Clip(const Node& node) {
    check_type(node.input(0), cuda::kNumbers);
    if (node.version >= 11) return;
    bounds_ = {node.float_attribute("min").value_or(-FLT_MAX), node.float_attribute("max").value_or(FLT_MAX)};
  }

  void run(Context& context) override {
    const Tensor least = context.input(1), most = context.input(2);
    std::vector<Tensor> inputs{context.input(0)};
    for (const Tensor& bound : {least, most}) {
      require(!bound || bound.shape.elements() == 1, "a bound must be one number, got the shape ",
              bound.shape);
      if (bound) inputs.push_back({bound.data, bound.type});
    }
    const Formula formula = least && most ? Formula::Clip
                            : least       ? Formula::Max
                            : most        ? Formula::Min
                            : bounds_     ? Formula::ClipToAttributes
                                          : Formula::Cast;
    evaluate(context, formula, context.output(0, inputs[0].shape), inputs,
             bounds_.value_or(cuda::Constants{}));
  }

 private:
  std::optional<cuda::Constants> bounds_;
};

// QuantizeLinear and DequantizeLinear, by tensor, axis or block. `saturate` concerns only types that are
// declined.
class Quantization : public Kernel {
 public:
  explicit Quantization(const Node& node)
      : formula_(node.type == "QuantizeLinear" ? Formula::Quantize : Formula::Dequantize),
        axis_(node.int_attribute("axis").value_or(1)),
        block_(limited(node.int_attribute("block_size").value_or(0), 0, INT32_MAX, "block_size")) {
    using enum DType;
    const bool to_codes = formula_ == Formula::Quantize;
    const Value &codes = to_codes ? node.output(0) : node.input(0),
                &reals = to_codes ? node.input(0) : node.output(0);
    check_type(codes, cuda::set_of(i8, u8, i16, u16, i32));
    check_type(reals, cuda::kFloats);
    check_type(node.input(1), cuda::kFloats);
    if (!to_codes) return;
    const DType scale = node.input(1).type,
                precision = static_cast<DType>(node.int_attribute("precision").value_or(0));
    decline_unless(precision == undefined || precision == scale || precision == f32,
                   "precision must be float32 or the scale's, got ", precision);
    const float count = 1 << 8 * size_of(codes.type),
                least = cuda::has(cuda::kSigned, codes.type) ? -count / 2 : 0;
    constants_ = {least, least + count - 1, precision == undefined ? scale : precision};
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), scale = context.input(1), zero = context.input(2);
    Tensor output = context.output(0, input.shape);
    const bool single = scale.shape.rank() <= 1 && scale.shape.elements() == 1;
    require(!zero || zero.shape == scale.shape || (single && zero.shape.elements() == 1),
            "the zero point is ", zero.shape, " but the scale is ", scale.shape);
    Shape grouped;  // the scale's shape under the output's axes
    if (!single) {
      const int axis = resolve_axis(axis_, input.shape.rank());
      const int64_t outer = input.shape.product(0, axis), extent = input.shape[axis],
                    inner = input.shape.product(axis + 1, input.shape.rank());
      Shape wanted = block_ ? input.shape : Shape{extent};
      if (block_) wanted[axis] = ceil_div(extent, block_);
      data_of(scale, "the scale", wanted);
      grouped = block_ ? Shape{outer, wanted[axis], 1, inner} : Shape{extent, 1};
      output.shape = block_ && extent % block_ == 0 ? Shape{outer, wanted[axis], block_, inner}
                                                    : Shape{outer, extent, inner};
    }
    std::vector<Window> inputs{{input, output.shape}, {scale, grouped}};
    if (zero) inputs.emplace_back(zero, grouped);
    if (grouped.rank() > output.shape.rank()) {
      for (Window& part : std::span(inputs).subspan(1)) part = spread(context, part, output.shape);
    }
    map(context, formula_, output, inputs, constants_);
  }

 private:
  // No strides describe blocks of which the last is shorter, so each element gets its own number.
  Window spread(Context& context, Window part, const Shape& shape) const {
    const int64_t blocks = part.tensor.shape[1], block = std::min<int64_t>(block_, shape[1]);
    const Tensor each = scratch_tensor(context, part.tensor.type, {shape[0], blocks, block, shape[2]});
    copy(context, each, part.expand(each.shape));
    return Window(each, {shape[0], blocks * block, shape[2]}).slice(1, 0, shape[1]);
  }

  Formula formula_;
  int64_t axis_;
  int block_;
  cuda::Constants constants_{};
};

}  // namespace

void add_arithmetic_operators(std::vector<Operator>& list) {
  for (const Line& line : kTable) list.push_back(standard<Arithmetic>(line.name, line.first_version));
  list.push_back(standard<Cast>("Cast", 6));
  list.push_back(standard<Clip>("Clip", 6));
  list.push_back(standard<Quantization>("QuantizeLinear", 10));
  list.push_back(standard<Quantization>("DequantizeLinear", 10));
}

}  // namespace spillway::ops
