// ai.spillway::Linear: Y = A * [B0; B1; B2]^T + bias, for the graphs that the Python package writes. The
// matrices lie apart in their file, and are joined on the way to the GPU so that one launch serves them all.
#include "cuda/runtime/memory.h"
#include "ops/quantized/packed_contract.h"

namespace spillway::ops {
namespace {

enum Input { kA, kBias, kB0, kB1, kB2 };
const std::vector<bool> kOptionalInputs = {false, true, false, true, true};

// Without data.
Bank read_weights(const Node& node) {
  Bank weights;
  weights.format = format_from_id(required_int(node, "packed_type"), "packed_type");
  weights.rows = matrix_side(required_int(node, "N"), "N");
  weights.columns = matrix_columns(required_int(node, "K"), weights.format, "K");
  require_inputs(node, {"A", "bias", "B0", "B1", "B2"}, kOptionalInputs);
  require_float(node.input(kA), "A");
  require_output(node, node.input(kA).type);
  int64_t rows = 0;
  for (const Input index : {kB0, kB1, kB2}) {
    const Value& part = node.input(index);
    if (!part) continue;
    require_bytes(part, "each B");
    require(part.constant && part.shape, "each B must be a constant");
    require_shape(*part.shape, {-1, weights.row_bytes()}, "each B");
    rows += part.shape->front();
  }
  require(rows == weights.rows, "N is ", weights.rows, ", but the matrices have ", rows, " rows");
  if (const Value& bias = node.input(kBias)) {
    require_float(bias, "bias");
    require(bias.constant && bias.shape, "bias must be a constant");
    require_shape(*bias.shape, {rows}, "bias");
    weights.bias_type = bias.type;
  }
  return weights;
}

class Linear final : public Kernel {
 public:
  Linear(const Node& node, const Session& session)
      : session_(session),
        weights_(read_weights(node)),
        codes_(cuda::allocate_within(session.budget(), int64_t{weights_.rows} * weights_.row_bytes(),
                                     "weights")) {
    const auto stream = cuda::create_stream();
    uint8_t* to = codes_.get();
    for (const Input index : {kB0, kB1, kB2}) {
      const Value& part = node.input(index);
      if (!part) continue;
      cuda::copy(to, part.host_data, part.shape->elements(), stream.get());
      to += part.shape->elements();
    }
    cuda::synchronize(stream.get());
  }

  void run(Context& context) override {
    const Tensor input = context.input(kA);
    const int rows = count_rows(input.shape, weights_.columns, "A");
    Shape shape = input.shape;
    shape.back() = weights_.rows;
    const Tensor output = context.output(0, shape);
    if (rows == 0) return;
    Bank weights = weights_;
    weights.bias.data = context.input(kBias).as<uint8_t>();
    run_product({weights, {codes_.get()}, input, output, rows, {}, true, tactic_for(tactics, rows)}, session_,
                context);
  }

  const Bank& weights() const { return weights_; }
  Tactics tactics{};

 private:
  const Session& session_;
  const Bank weights_;
  const cuda::Owned<uint8_t> codes_;
};

}  // namespace

Operator linear() {
  return with_kernel<Linear>({.domain = "ai.spillway",
                              .name = "Linear",
                              .host_inputs = {kB0, kB1, kB2},
                              .schema = Schema{kOptionalInputs, infer_product},
                              .check = [](const Node& node, Session&) {
                                require_known_attributes(node, {"packed_type", "K", "N"});
                                read_weights(node);
                              }});
}

}  // namespace spillway::ops
