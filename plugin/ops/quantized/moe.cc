// The contracts of com.microsoft::MoE and QMoE.
#include <functional>

#include "ops/quantized/expert_kernel.h"
#include "ops/quantized/packed_contract.h"
#include "ops/quantized/scaling_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

// A projection's name and its inputs.
struct Fc {
  std::string name;
  int weights, bias, scales = -1, zeros = -1, global_scale = -1;
};

// By projection.
const Fc kMoE[] = {{"fc1", 2, 3}, {"fc3", 6, 7}, {"fc2", 4, 5}};
const Fc kQMoE[] = {{"fc1", 2, 4, 3, 11, 15}, {"fc3", 8, 10, 9, 13, 15}, {"fc2", 5, 7, 6, 12, 16}};
constexpr int kMixing = 14, kFirstActivationScale = 17;

// Reads what both operators share. `rows_of(fc)` gives a tensor's rows, and `read_weights(fc, bank, source)`
// completes a bank whose size is set.
template <class RowsOf, class ReadWeights>
ExpertContract read_layer(const Node& node, const Fc (&inputs)[kProjections], RowsOf rows_of,
                          ReadWeights read_weights) {
  ExpertContract contract{.scores_name = "router_probs", .mixing_input = kMixing};
  ExpertLayer& layer = contract.layer;
  const Value& fc1 = node.input(inputs[kGate].weights);
  layer.experts = count_experts(constant_shape(fc1, "fc1_experts_weights", 3)[0]);
  layer.routing = read_routing(node, layer.experts, false);
  layer.routing.sparse_mixer = node.int_attribute("use_sparse_mixer").value_or(0) != 0;
  require(!layer.routing.sparse_mixer || (layer.routing.top_k == 2 && !node.input(kMixing)),
          "use_sparse_mixer needs a k of 2, and takes no router_weights");

  const std::string name = node.string_attribute("activation_type").value_or("relu");
  const bool has_fc3 = bool(node.input(inputs[kUp].weights)), glu = name == "swiglu" || name == "geglu";
  Fusion fusion = read_fusion(node);
  require(fusion == Fusion::separate || (glu && !has_fc3), "swiglu_fusion=", int(fusion),
          " needs the activation_type swiglu or geglu, and no fc3_experts_weights");
  if (glu && !has_fc3 && fusion == Fusion::separate) fusion = Fusion::interleaved;  // as older exports mean
  layer.activation.kind =
      activation_kind(name, {"relu", "gelu", "silu", "swiglu", "identity", "relu2", "geglu"});
  const int64_t after = node.int_attribute("swiglu_limit_after_activation").value_or(0);
  require(after == 0 || (after == 1 && name == "swiglu"),
          "swiglu_limit_after_activation must be 0, or 1 with swiglu, not ", after, " with ", name);
  if (name == "swiglu") {
    const float limit = node.float_attribute("swiglu_limit").value_or(INFINITY);
    require(limit >= 0, "swiglu_limit must not be negative, but it is ", limit);
    layer.activation = {Activation::Kind::silu, finite_attribute(node, "activation_alpha", 1),
                        finite_attribute(node, "activation_beta", 0), limit, after == 1};
  }

  const int64_t fc1_rows = rows_of(inputs[kGate]), width = rows_of(inputs[kDown]);
  const int64_t inner = inner_size(fc1_rows, fusion);
  for (Projection projection : {kGate, kUp, kDown}) {
    const Fc& fc = inputs[projection];
    if (projection == kUp && !has_fc3) {
      for (int input : {fc.bias, fc.scales, fc.zeros})
        require(!node.input(input), "'", node.input(input).name,
                "' belongs to fc3, but there is no fc3_experts_weights");
      continue;
    }
    Bank& bank = layer.banks[projection];
    bank.rows = matrix_side(projection == kDown ? width : fc1_rows, "the number of rows of " + fc.name);
    bank.columns = matrix_side(projection == kDown ? inner : width, "the number of columns of " + fc.name);
    contract.sources[projection].parts[kCodes] = fc.weights;
    read_weights(fc, bank, contract.sources[projection]);
    read_bias(node, fc.bias, fc.name, projection, contract);
  }
  fuse_gate_and_up(fusion, contract);
  check_expert_inputs(node, contract);
  return contract;
}

ExpertContract read_moe(const Node& node, const Session&) {
  const auto shape_of = [&](const Fc& fc) {
    return constant_shape(node.input(fc.weights), fc.name + "_experts_weights", 3);
  };
  return read_layer(
      node, kMoE, [&](const Fc& fc) { return shape_of(fc)[1]; },
      [&](const Fc& fc, Bank& bank, ExpertContract::Source&) {
        require_float(node.input(fc.weights), "the weights");
        bank.format = float_format(node.input(fc.weights).type);
        matrix_columns(bank.columns, bank.format, "the number of columns of " + fc.name);
        require_shape(shape_of(fc), {shape_of(kMoE[kGate])[0], bank.rows, bank.columns},
                      fc.name + "_experts_weights");
      });
}

class QMoEReader {
 public:
  QMoEReader(const Node& node, const Session& session)
      : node_(node),
        kind_(node.string_attribute("quant_type").value_or("int")),
        prepacked_(node.int_attribute("weights_prepacked").value_or(-1)),
        block_(std::max<int64_t>(node.int_attribute("block_size").value_or(0), 0)),
        prepacked_by_option_(session.options().qmoe_prepacked) {
    // Activations keep their own type, as they do in ONNX Runtime before sm_100, and so need no scales.
    const bool has_activation_scales = kind_ == "wfp4afp8";
    if (has_activation_scales) kind_ = "fp4";
    require(kind_ == "int" || kind_ == "fp4" || kind_ == "nvfp4" || kind_ == "fp8",
            "quant_type must be int, fp4, nvfp4, fp8 or wfp4afp8, not '", kind_, "'");
    require(prepacked_ >= -1 && prepacked_ <= 1, "weights_prepacked must be -1, 0 or 1, not ", prepacked_);
    for (size_t i = kFirstActivationScale; i < node.inputs.size() && !has_activation_scales; ++i)
      require(!node.input(i), "'", node.input(i).name, "' is a scale for FP8 activations, but quant_type is ",
              kind_);
  }

  bool leaves_layout_open() const { return kind_ == "int" && prepacked_ == -1 && !prepacked_by_option_; }

  // Weights may declare their sides in either order, so the scales tell where there is one for each row.
  int64_t rows_of(const Fc& fc) const { return kind_ == "fp8" ? weights_shape(fc)[1] : scales_shape(fc)[1]; }

  void read_weights(const Fc& fc, Bank& bank, ExpertContract::Source& source) const {
    const int64_t experts = weights_shape(kQMoE[kGate])[0];
    const std::string name = fc.name + "_experts_weights";
    const DType type = node_.input(fc.weights).type;
    require(type == DType::u8 || (type == DType::e4m3 && kind_ == "fp8"), name, " cannot be ", type,
            " with the quant_type ", kind_);
    const int bits = read_format(fc, bank);
    matrix_columns(bank.columns, bank.format, "the number of columns of " + fc.name);
    const Shape by_rows{experts, bank.rows, bank.row_bytes()},
        by_columns{experts, bank.columns, int64_t{bank.rows} * bits / 8};
    source.transposed = kind_ == "fp4" || (kind_ == "nvfp4" && prepacked_ != 1);
    if (kind_ == "fp8" || weights_shape(fc) != by_columns || by_columns.elements() != by_rows.elements())
      require_shape(weights_shape(fc), source.transposed ? by_columns : by_rows,
                    concat(name, " in ", bank.format));

    const bool has_global_scale = kind_ != "int" && (kind_ != "fp8" || block_ == 0);
    if (expect(fc.global_scale, fc.name + "_global_scale", has_global_scale)) {
      require_constant(fc.global_scale, fc.name + "_global_scale", DType::f32, {experts});
      source.factor = fc.global_scale;
    }
    bank.scaling = scaling_of(DType::undefined, bank.rows, bank.columns, 0, bits);
    if (expect(fc.scales, fc.name + "_scales", kind_ != "fp8" || block_ > 0)) {
      read_scales(fc, experts, bits, bank);
      source.parts[kScales] = fc.scales;
    }
    if (expect(fc.zeros, fc.name + "_zero_points", kind_ == "int" && node_.input(fc.zeros))) {
      const int64_t row_bits = bank.scaling.zero_row_bits;
      require_constant(fc.zeros, fc.name + "_zero_points", DType::u8,
                       scales_shape(fc).rank() == 2 ? Shape{experts, ceil_div(bank.rows * row_bits, 8)}
                                                    : Shape{experts, bank.rows, row_bits / 8});
      bank.scaling.zeros = Scaling::Zeros::packed;
      source.parts[kZeros] = fc.zeros;
    }
  }

 private:
  const Shape& weights_shape(const Fc& fc) const {
    return constant_shape(node_.input(fc.weights), fc.name + "_experts_weights", 3);
  }

  const Shape& scales_shape(const Fc& fc) const {
    expect(fc.scales, fc.name + "_scales", true);
    const Value& scales = node_.input(fc.scales);
    const bool by_channel = kind_ == "int" && block_ == 0 && scales.shape && scales.shape->rank() == 2;
    return constant_shape(scales, fc.name + "_scales", by_channel ? 2 : 3);
  }

  bool expect(int input, const std::string& name, bool wanted) const {
    require(bool(node_.input(input)) == wanted, "the quant_type ", kind_, wanted ? " needs " : " takes no ",
            name, kind_ == "fp8" ? concat(" with a block_size of ", block_) : "");
    return wanted;
  }

  void require_constant(int input, const std::string& name, DType type, const Shape& shape) const {
    require(node_.input(input).type == type, name, " must be ", type, ", not ", node_.input(input).type);
    require_shape(constant_shape(node_.input(input), name, shape.rank()), shape, name);
  }

  // Returns the bits of a weight.
  int read_format(const Fc& fc, Bank& bank) const {
    std::string key = fc.name + "_expert_weight_bits";
    if (!node_.int_attribute(key.c_str())) key = "expert_weight_bits";
    const int64_t bits = node_.int_attribute(key.c_str()).value_or(4);
    if (kind_ == "int") {
      bank.format =
          integer_format(bits, prepacked_ == -1 ? prepacked_by_option_ == true : prepacked_ == 1, key);
    } else {
      bank.format = kind_ == "fp8" ? Format::FP8 : Format::FP4;
      require(bits == (kind_ == "fp8" ? 8 : 4), key, " cannot be ", bits, " with the quant_type ", kind_);
    }
    return static_cast<int>(bits);
  }

  void read_scales(const Fc& fc, int64_t experts, int bits, Bank& bank) const {
    const std::string name = fc.name + "_scales";
    const Shape& shape = scales_shape(fc);
    DType type = node_.input(fc.scales).type;
    int64_t block = block_;
    if (bank.format == Format::FP4) {
      const DType own_type = kind_ == "fp4" ? DType::e8m0 : DType::e4m3;
      require(type == own_type || type == DType::u8, name, " must be ", own_type, ", not ", type);
      type = own_type, block = kind_ == "fp4" ? 32 : 16;
      require(block_ == 0 || block_ == block, "block_size must be ", block, " with the quant_type ", kind_,
              ", not ", block_);
    } else {
      require_float(node_.input(fc.scales), name.c_str());
      if (block == 0 && shape.rank() == 3) block = bank.columns / shape[2];
    }
    bank.scaling.type = type;
    if (shape.rank() == 2) return require_shape(shape, {experts, bank.rows}, name);
    const int columns = block_size(block, "block_size"), rows = kind_ == "fp8" ? columns : 1;
    bank.scaling = scaling_of(type, bank.rows, bank.columns, columns, bits, rows);
    require_shape(shape, {experts, ceil_div(bank.rows, rows), bank.scaling.blocks}, name);
  }

  const Node& node_;
  std::string kind_;
  const int64_t prepacked_, block_;
  const std::optional<bool> prepacked_by_option_;
};

ExpertContract read_qmoe(const Node& node, const Session& session) {
  const QMoEReader reader(node, session);
  ExpertContract contract = read_layer(node, kQMoE, std::bind_front(&QMoEReader::rows_of, &reader),
                                       std::bind_front(&QMoEReader::read_weights, &reader));
  contract.may_be_prepacked = reader.leaves_layout_open();
  return contract;
}

template <ExpertContract (*kRead)(const Node&, const Session&)>
Operator expert_operator(const char* name, std::vector<int> constants) {
  return {.domain = "com.microsoft",
          .name = name,
          .on_cpu = true,
          .host_inputs = std::move(constants),
          .check = [](const Node& node, Session& session) { kRead(node, session); },
          .create =
              [](const Node& node, Session& session) {
                const auto warn = [&](const char* what) {
                  session.log()(Severity::warning, concat(node.name, ": ", what));
                };
                if (node.string_attribute("activation_type") != "swiglu" && has_swiglu_constants(node))
                  warn("activation_alpha, activation_beta and swiglu_limit have no effect except on swiglu");
                if (node.string_attribute("quant_type") == "wfp4afp8")
                  warn("the activations are not rounded to FP8, so their scales have no effect");
                if (node.int_attribute("use_sparse_mixer") > 0 &&
                    node.int_attribute("normalize_routing_weights") == 1)
                  warn("normalize_routing_weights has no effect with use_sparse_mixer");
                if (node.int_attribute("accuracy_level") == 1 && session.options().quantize_activations)
                  warn(
                      "accuracy_level has no effect; ep.spillway.quantize_activations=0 keeps activations in "
                      "float32");
                return create_expert_kernel(node, kRead(node, session), session);
              }};
}

}  // namespace

Operator moe() { return expert_operator<read_moe>("MoE", {2, 3, 4, 5, 6, 7}); }
Operator qmoe() {
  return expert_operator<read_qmoe>("QMoE", {2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 15, 16});
}

}  // namespace spillway::ops
