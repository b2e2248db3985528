// ai.spillway's Dense: Y = A * B^T * factor + bias, with B packed; and Router, the same for a router.
#include "cuda/experts/router.h"
#include "ops/contract/ragged.h"
#include "ops/quantized/packed_contract.h"

namespace spillway::ops {
namespace {

// With the attribute float_output, Y is float32 whatever A is.
class Dense : public Kernel {
 public:
  enum Input { kA, kB, kBias, kFactor };

  Dense(const Node& node, const Session& session)
      : session_(session), float_output_(flag(node, "float_output")) {
    activation_type(node.input(kA).type, session);
    require_bytes(node.input(kB), "B");
    require(node.input(kB).constant, "B must be a constant");
    require_type(node, DType::f32, {kBias, kFactor});
    weights_.format = format_from_id(required_int(node, "packed_type"), "packed_type");
    weights_.rows = matrix_side(required_int(node, "N"), "N");
    weights_.columns = matrix_columns(required_int(node, "K"), weights_.format, "K");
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
    p.constant = true;
    p.tactic = tactic_for(tactics, p.rows);
    p.float_output = float_output_;
    return p;
  }

  const Session& session_;

 private:
  bool float_output_;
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
    require(flag(node, "float_output") && node.input(kNormWeight).constant && !node.input(kFactor),
            "a router needs float_output and a constant norm_weight, and takes no factor");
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

}  // namespace

void add_dense_product_operators(std::vector<Operator>& list) {
  list.push_back(ragged_operator<Dense>("Dense", {false, false, true, true}, Dense::infer));
  list.push_back(ragged_operator<Router>("Router", {false, false, true, true, false, false}, Dense::infer));
}

}  // namespace spillway::ops
