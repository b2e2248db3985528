#include "ops/quantized/with_shared_expert.h"

#include "cpu/layer.h"
#include "cuda/product/packed.h"
#include "ops/contract/ragged.h"
#include "ops/quantized/expert_contract.h"
#include "ops/quantized/packed_contract.h"

namespace spillway::ops {
namespace {

enum Member { kWeights, kBias, kFactor, kMembers };
constexpr const char* kNames[] = {"shared_gate", "shared_up", "shared_down"};

int input_of(int first_input, Projection projection, Member member) {
  return first_input + 1 + int{projection} * kMembers + member;
}

class WithSharedExpert final : public Kernel {
 public:
  WithSharedExpert(std::unique_ptr<Kernel> routed, const ExpertLayer& layer, int first_input,
                   Session& session)
      : routed_(std::move(routed)), layer_(layer), first_input_(first_input), session_(session) {}

  void run(Context& context) override {
    const Tensor input = context.input(first_input_);
    const int rows = rows_in(input, "shared_input");
    data_of(input, "shared_input", {rows, layer_.width()});
    const Tensor output = context.output(1, input.shape);
    const ExpertLayer layer = bind(context);
    if (session_.device() == Device::cpu) {
      routed_->run(context);
      const std::vector<cpu::Route> routes(rows, {0, 1.f});
      cpu::run_layer(layer, routes.data(), input.data, output.data, input.type, rows,
                     session_.cpu_precision(input.type), context.parallel());
    } else if constexpr (kWithCuda) {
      const auto shared = prepare_launches(layer, input, output, context);
      if (cuda::SideStream* side = session_.side_stream())
        return side->run(context.stream(), shared, [&] { routed_->run(context); });
      routed_->run(context);
      shared(context.stream());
    }
  }

 private:
  ExpertLayer bind(Context& context) const {
    ExpertLayer layer = layer_;
    for (Projection projection : {kGate, kUp, kDown}) {
      Bank& bank = layer.banks[projection];
      if (bank.rows == 0) continue;
      const auto index = [&](Member member) { return input_of(first_input_, projection, member); };
      const Tensor codes = context.input(index(kWeights));
      bank.planes[kCodes].data =
          session_.device() == Device::gpu ? aligned_on_gpu(codes, context) : codes.as<uint8_t>();
      bank.bias.data = input_data<uint8_t>(context, index(kBias), "a shared bias", {bank.rows});
      bank.factor.data = input_data<uint8_t>(context, index(kFactor), "a shared factor", {1});
    }
    return layer;
  }

  std::function<void(cuda::Stream)> prepare_launches(const ExpertLayer& layer, const Tensor& input,
                                                     const Tensor& output, Context& context) const {
    const int rows = static_cast<int>(input.shape[0]);
    const auto product = [&](Projection projection, const void* from, void* to) {
      const Bank& bank = layer.banks[projection];
      const Tensor codes = context.input(input_of(first_input_, projection, kWeights));
      return cuda::PackedMatMul{.weights = bank,
                                .input = from,
                                .output = to,
                                .type = input.type,
                                .rows = rows,
                                .round_weights = !session_.options().unrounded_weights,
                                .constant_weights = bank.planes[kCodes].data == codes.data};
    };
    const auto inner_matrix = [&](DType type) {
      return context.scratch(int64_t{rows} * layer.inner() * size_of(type));
    };

    std::vector<cuda::PackedMatMul> products;
    cuda::PackedMatMul gate = product(kGate, aligned_on_gpu(input, context), inner_matrix(input.type));
    gate.activation = layer.activation;
    if (layer.gated() && layer.banks[kUp].format == gate.weights.format) {
      gate.up = layer.banks[kUp];
      gate.constant_weights &= product(kUp, nullptr, nullptr).constant_weights;
    } else if (layer.gated()) {
      cuda::PackedMatMul& up = products.emplace_back(product(kUp, gate.input, inner_matrix(DType::f32)));
      up.raw_sums = true;
      gate.stored_up = static_cast<const float*>(up.output);
    }
    products.push_back(gate);
    products.push_back(product(kDown, gate.output, output.data));
    return [products](cuda::Stream stream) {
      if constexpr (kWithCuda) {
        for (const cuda::PackedMatMul& each : products) cuda::matmul(each, stream);
      }
    };
  }

  const std::unique_ptr<Kernel> routed_;
  const ExpertLayer layer_;
  const int first_input_;
  Session& session_;
};

}  // namespace

ExpertLayer read_shared_expert(const Node& node, int first_input, Activation activation) {
  const auto shape_of = [&](Projection projection) -> const Shape& {
    return expert_weights_shape(node.input(input_of(first_input, projection, kWeights)), kNames[projection],
                                2);
  };
  require_type(node, node.input(0).type, {first_input});
  const int64_t inner = shape_of(kGate)[0], width = shape_of(kDown)[0];
  ExpertLayer layer{.experts = 1, .activation = activation};
  for (Projection projection : {kGate, kUp, kDown}) {
    if (projection == kUp && !node.input(input_of(first_input, kUp, kWeights))) continue;
    const std::string key = concat(kNames[projection], "_type");
    Bank& bank = layer.banks[projection];
    bank.format = format_from_id(required_int(node, key.c_str()), key.c_str());
    bank.rows = matrix_side(projection == kDown ? width : inner, kNames[projection]);
    bank.columns = matrix_columns(projection == kDown ? inner : width, bank.format, kNames[projection]);
    require_shape(shape_of(projection), {bank.rows, bank.row_bytes()}, kNames[projection]);
    require_type(node, DType::f32,
                 {input_of(first_input, projection, kBias), input_of(first_input, projection, kFactor)});
  }
  return layer;
}

std::unique_ptr<Kernel> with_shared_expert(std::unique_ptr<Kernel> routed, const Node& node, int first_input,
                                           Activation activation, Session& session) {
  return std::make_unique<WithSharedExpert>(
      std::move(routed), read_shared_expert(node, first_input, activation), first_input, session);
}

}  // namespace spillway::ops
