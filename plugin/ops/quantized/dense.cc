// ai.spillway's Dense: Y = A * B^T * factor + bias, with B packed; Router, the same for a router; and
// HeadDense, with a matrix for each head.
#include "cpu/packed.h"
#include "cuda/experts/router.h"
#include "cuda/product/packed.h"
#include "ops/contract/ragged.h"
#include "ops/quantized/packed_contract.h"

namespace spillway::ops {
namespace {

// The matrix of input 1, without its data.
Bank read_weights(const Node& node, const Session& session) {
  activation_type(node.input(0).type, session);
  require_bytes(node.input(1), "B");
  Bank weights;
  weights.format = format_from_id(required_int(node, "packed_type"), "packed_type");
  weights.rows = matrix_side(required_int(node, "N"), "N");
  weights.columns = matrix_columns(required_int(node, "K"), weights.format, "K");
  return weights;
}

// With the attribute float_output, Y is float32 whatever A is. Or else `activation` may name a function of
// it.
class Dense : public Kernel {
 public:
  enum Input { kA, kB, kBias, kFactor };

  Dense(const Node& node, const Session& session)
      : session_(session),
        float_output_(flag(node, "float_output")),
        constant_(node.input(kB).constant),
        activation_(choice<Activation::Kind>(node, "activation",
                                             {{"identity", Activation::Kind::identity},
                                              {"relu2", Activation::Kind::relu2},
                                              {"silu", Activation::Kind::silu}})),
        weights_(read_weights(node, session)) {
    require_type(node, DType::f32, {kBias, kFactor});
    require(!float_output_ || activation_ == Activation::Kind::identity,
            "float_output and an activation do not go together");
  }

  void run(Context& context) override { run_product(bind(context), session_, context); }

  static Value infer(const Node& node) {
    return rows_of(node, flag(node, "float_output") ? DType::f32 : node.input(kA).type,
                   required_int(node, "N"));
  }

  const Bank& weights() const { return weights_; }
  Tactics tactics{};

 protected:
  DenseProduct bind(Context& context) const {
    DenseProduct p{.weights = weights_, .codes = context.input(kB), .input = context.input(kA)};
    p.rows = limited(rows_in(p.input, "A"), 1, INT32_MAX, "the number of rows");
    data_of(p.input, "A", {p.rows, weights_.columns});
    data_of(p.codes, "B", {weights_.rows, weights_.row_bytes()});
    p.weights.bias.data = input_data<uint8_t>(context, kBias, "bias", {weights_.rows});
    p.weights.factor.data = input_data<uint8_t>(context, kFactor, "factor", {1});
    p.output = context.output(0, {p.rows, weights_.rows});
    p.activation.kind = activation_;
    p.constant = constant_;
    p.tactic = tactic_for(tactics, p.rows);
    p.float_output = float_output_;
    return p;
  }

  const Session& session_;

 private:
  bool float_output_, constant_;
  Activation::Kind activation_;
  Bank weights_;  // without data
};

// A must be the RMS norm of `residual`, with `norm_weight` and the attribute epsilon. Where A has been
// rounded and the rows are few, the scores come from those, at no cost in time.
class Router : public Dense {
 public:
  enum { kResidual = kFactor + 1, kNormWeight };

  Router(const Node& node, const Session& session)
      : Dense(node, session), epsilon_(node.float_attribute("epsilon").value_or(1e-5f)) {
    require_type(node, DType::f32, {kResidual, kNormWeight});
    require(flag(node, "float_output") && node.input(kB).constant && node.input(kNormWeight).constant &&
                !node.input(kFactor),
            "a router needs float_output, a constant B and a constant norm_weight, and takes no factor");
  }

  void run(Context& context) override {
    const DenseProduct product = bind(context);
    cuda::RouterScores exact{product.weights,
                             input_data<float>(context, kResidual, "residual", product.input.shape),
                             input_data<float>(context, kNormWeight, "norm_weight", {weights().columns}),
                             product.output.as<float>(),
                             product.rows,
                             epsilon_};
    exact.weights.planes[kCodes].data = product.codes.as<uint8_t>();
    if constexpr (kWithCuda) {
      if (session_.device() == Device::gpu && cuda::can_score(exact))
        return cuda::score(exact, context.stream());
    }
    run_product(product, session_, context);
  }

 private:
  float epsilon_;
};

// A is [rows, heads x any], and Y [rows, heads x N]. The first K columns of each head meet the last N rows of
// that head's part of B, which is [heads, N or more, row bytes].
class HeadDense : public Kernel {
 public:
  enum Input { kA, kB };

  HeadDense(const Node& node, const Session& session)
      : session_(session), heads_(read_heads(node)), weights_(read_weights(node, session)) {
    require(node.input(kB).constant, "B must be a constant");
  }

  void run(Context& context) override {
    const Tensor input = context.input(kA), codes = context.input(kB);
    const int rows = rows_in(input, "A"), pitch = narrow<int>(input.shape[1] / heads_, "a head's size");
    require(input.shape[1] % (8 * heads_) == 0 && pitch >= weights_.columns, "A must have ", heads_,
            " heads of at least ", weights_.columns, " columns, a multiple of 8, got ", input.shape);
    require_shape(codes.shape, {heads_, -1, weights_.row_bytes()}, "B");
    Bank weights = weights_;
    weights.first = limited(codes.shape[1], weights.rows, kMaxMatrixSide, "the rows of B") - weights.rows;
    weights.planes[kCodes] = {codes.as<uint8_t>(), codes.shape.product(1, 3)};
    const Tensor output = context.output(0, {rows, int64_t{heads_} * weights.rows});
    if (session_.device() == Device::cpu) {
      cpu::matmul_by_head(weights, heads_, input.as<float>(), pitch, output.as<float>(), rows,
                          session_.cpu_precision(input.type), context.parallel());
    } else if constexpr (kWithCuda) {
      weights.planes[kCodes].data = aligned_on_gpu(codes, context);
      cuda::matmul({.weights = weights,
                    .input = aligned_on_gpu(input, context),
                    .output = output.data,
                    .type = input.type,
                    .rows = rows,
                    .round_weights = !session_.options().unrounded_weights,
                    .constant_weights = weights.planes[kCodes].data == codes.data,
                    .heads = heads_,
                    .input_pitch = pitch},
                   context.stream());
    }
  }

  static Value infer(const Node& node) {
    return rows_of(node, node.input(kA).type,
                   int64_t{read_heads(node)} * matrix_side(required_int(node, "N"), "N"));
  }

 private:
  static int read_heads(const Node& node) { return ranged_attribute(node, "heads", 0, 1, kMaxExperts); }

  const Session& session_;
  int heads_;
  Bank weights_;  // without data
};

}  // namespace

void add_dense_product_operators(std::vector<Operator>& list) {
  list.push_back(ragged_operator<Dense>("Dense", {false, false, true, true}, Dense::infer));
  list.push_back(ragged_operator<Router>("Router", {false, false, true, true, false, false}, Dense::infer));
  list.push_back(ragged_operator<HeadDense>("HeadDense", {false, false}, HeadDense::infer));
}

}  // namespace spillway::ops
