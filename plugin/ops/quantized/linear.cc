// ai.spillway::Linear: Y = A * [B0; B1; B2; B3]^T + bias, for the graphs that the Python package writes. The
// matrices lie apart in their file. Neighbours of one format are joined on the way to the GPU, so that one
// launch serves them, and the launches for different formats run side by side.
#include "cuda/product/packed.h"
#include "cuda/runtime/memory.h"
#include "ops/quantized/packed_contract.h"

namespace spillway::ops {
namespace {

enum Input { kA, kBias, kFirstMatrix };
const std::vector<bool> kOptionalInputs = {false, true, false, true, true, true};

// Neighbouring matrices of one format.
struct Launch {
  Bank weights;   // without data
  int first_row;  // among those of all matrices
  std::vector<int> inputs;
};

std::vector<Launch> read_launches(const Node& node) {
  require_inputs(node, {"A", "bias", "B0", "B1", "B2", "B3"}, kOptionalInputs);
  require_float(node.input(kA), "A");
  require_output(node, node.input(kA).type);
  const auto types = node.ints_attribute("packed_types").value_or(std::vector<int64_t>{});
  require(types.size() + kFirstMatrix == node.inputs.size(), "packed_types must have an entry for each B");
  const Value& bias = node.input(kBias);

  std::vector<Launch> launches;
  int rows = 0, index = kFirstMatrix;
  for (const int64_t type : types) {
    const Value& part = node.input(index);
    const Format format = format_from_id(type, "packed_types");
    if (launches.empty() || launches.back().weights.format != format) {
      Bank& weights = launches.emplace_back(Bank{}, rows).weights;
      weights.format = format;
      weights.columns = matrix_columns(required_int(node, "K"), format, "K");
      if (bias) weights.bias_type = bias.type;
    }
    Launch& launch = launches.back();
    require_bytes(part, "each B");
    require(part.constant && part.shape, "each B must be a constant");
    require_shape(*part.shape, {-1, launch.weights.row_bytes()}, "each B");
    const int own = matrix_side(part.shape->front(), "the rows of each B");
    launch.weights.rows += own, rows += own;
    launch.inputs.push_back(index++);
  }
  const int wanted = matrix_side(required_int(node, "N"), "N");
  require(rows == wanted, "N is ", wanted, ", but the matrices have ", rows, " rows");
  if (bias) {
    require_float(bias, "bias");
    require(bias.constant && bias.shape, "bias must be a constant");
    require_shape(*bias.shape, {rows}, "bias");
  }
  return launches;
}

class Linear final : public Kernel {
 public:
  Linear(const Node& node, Session& session) : rounds_weights_(!session.options().unrounded_weights) {
    const auto stream = cuda::create_stream();
    for (Launch& launch : read_launches(node)) {
      Bank& weights = launch.weights;
      const int64_t bytes = round_up(weights.rows * weights.row_bytes(), cuda::kPackedAlignment);
      auto codes = cuda::allocate_within(session.budget(), bytes, "weights");
      uint8_t* to = codes.get();
      for (const int index : launch.inputs) {
        const Value& part = node.input(index);
        cuda::copy(to, part.host_data, part.shape->elements(), stream.get());
        to += part.shape->elements();
      }
      const Tactics tactics = session.tactics_of(weights, node.input(kA).type);
      weights.planes[kCodes].data = codes.get();
      width_ += weights.rows;
      parts_.push_back({weights, launch.first_row, tactics, std::move(codes)});
    }
    cuda::synchronize(stream.get());
  }

  void run(Context& context) override {
    const Tensor input = context.input(kA), bias = context.input(kBias);
    const int rows = count_rows(input.shape, parts_[0].weights.columns, "A");
    Shape shape = input.shape;
    shape.back() = width_;
    const Tensor output = context.output(0, shape);
    if (rows == 0) return;
    const uint8_t* const aligned = aligned_on_gpu(input, context);
    std::vector<cuda::PackedMatMul> products;
    for (const Part& part : parts_) {
      cuda::PackedMatMul product{.weights = part.weights,
                                 .input = aligned,
                                 .output = output.as<uint8_t>() + part.first_row * size_of(input.type),
                                 .type = input.type,
                                 .rows = rows,
                                 .round_weights = rounds_weights_,
                                 .constant_weights = true,
                                 .tactic = tactic_for(part.tactics, rows),
                                 .output_pitch = width_};
      if (bias) product.weights.bias.data = bias.as<uint8_t>() + part.first_row * size_of(bias.type);
      products.push_back(product);
    }
    cuda::matmul_side_by_side(products, context.stream());
  }

 private:
  struct Part {
    Bank weights;
    int first_row;
    Tactics tactics;
    cuda::Owned<uint8_t> codes;
  };

  const bool rounds_weights_;
  std::vector<Part> parts_;
  int width_ = 0;
};

}  // namespace

Operator linear() {
  return with_kernel<Linear>(
      {.domain = "ai.spillway",
       .name = "Linear",
       .host_inputs = {kFirstMatrix, kFirstMatrix + 1, kFirstMatrix + 2, kFirstMatrix + 3},
       .schema = Schema{kOptionalInputs, infer_product},
       .check = [](const Node& node, Session&) {
         require_known_attributes(node, {"packed_types", "K", "N"});
         read_launches(node);
       }});
}

}  // namespace spillway::ops
