// ai.spillway's Dense: Y = A * B^T * factor + bias, with B packed; Router, the same of a norm; and
// HeadDense, with a matrix for each head.
#include "cpu/packed.h"
#include "cuda/experts/router.h"
#include "cuda/product/packed.h"
#include "ops/norm/residual.h"
#include "ops/quantized/packed_contract.h"

namespace spillway::ops {
namespace {

// The matrix B, without its data.
Bank read_weights(const Node& node, int input) {
  require_bytes(node.input(input), "B");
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
        weights_(read_weights(node, kB)) {
    activation_type(node.input(kA).type, session);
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

 private:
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
  bool float_output_, constant_;
  Activation::Kind activation_;
  Bank weights_;  // without data
};

// A ResidualNorm of one stream, with a third output: its norm * B^T + bias, in float32. For the rows of a
// step, that takes no launch of its own, and the norm is not rounded first.
class Router : public ResidualNorm {
 public:
  enum { kB = kInputs, kBias };

  Router(const Node& node, const Session& session)
      : ResidualNorm(node, session), session_(session), weights_(read_weights(node, kB)) {
    require_type(node, DType::f32, {kBias});
    require(node.input(kB).constant && node.input(kWeight).constant && !node.input(kBranchWeight),
            "a router needs a constant B and a constant weight, and takes no branch_weight");
  }

  void run(Context& context) override {
    const problems::ResidualNorm norm = bind(context);
    require(norm.streams == 1 && norm.width == weights_.columns, "a router needs one stream of K columns");
    DenseProduct product{.weights = weights_,
                         .codes = context.input(kB),
                         .input = {norm.normalized, norm.type, {norm.rows, norm.width}},
                         .output = context.output(2, {norm.rows, weights_.rows}),
                         .rows = limited(norm.rows, 1, INT32_MAX, "the number of rows"),
                         .constant = true,
                         .float_output = true};
    data_of(product.codes, "B", {weights_.rows, weights_.row_bytes()});
    product.weights.bias.data = input_data<uint8_t>(context, kBias, "bias", {weights_.rows});
    if (product.output.shape.elements() <= kFewScores) product.tactic.kernel = Tactic::Kernel::few_rows;
    if constexpr (kWithCuda) {
      cuda::RouterScores fused{norm, product.weights, product.output.as<float>()};
      fused.weights.planes[kCodes].data = product.codes.as<uint8_t>();
      if (session_.device() == Device::gpu && cuda::can_score(fused))
        return cuda::score(fused, context.stream());
    }
    compute(norm, context);
    run_product(product, session_, context);
  }

  static Value infer_scores(const Node& node) { return rows_of(node, DType::f32, required_int(node, "N")); }

 private:
  static constexpr int kFewScores = 1 << 16;  // which would give a kernel for many rows only a few blocks

  const Session& session_;
  Bank weights_;  // without data
};

// A is [rows, heads x any], and Y [rows, heads x N]. The first K columns of each head meet the last N rows of
// that head's part of B, which is [heads, N or more, row bytes].
class HeadDense : public Kernel {
 public:
  enum Input { kA, kB };

  HeadDense(const Node& node, const Session& session)
      : session_(session), heads_(read_heads(node)), weights_(read_weights(node, kB)) {
    activation_type(node.input(kA).type, session);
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
  std::vector<bool> optional = ResidualNorm::optional_inputs();
  optional.insert(optional.end(), {false, true});
  list.push_back(ragged_operator<Router>("Router", optional, Router::infer_norm,
                                         {Router::infer_sum, Router::infer_scores}));
  list.push_back(ragged_operator<HeadDense>("HeadDense", {false, false}, HeadDense::infer));
}

}  // namespace spillway::ops
