#include "ops/expert_kernel.h"

#include <bitset>
#include <map>

#include "cpu/convert.h"
#include "cpu/layer.h"
#include "ops/packed_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

void check_router(const Shape& shape, int rows, int experts, const char* what) {
  const int own_rows = count_rows(shape, experts, what);
  require(own_rows == rows || own_rows < 0 || rows < 0, what, " must have a row for each of the input's ",
          rows, ", but its shape is ", shape);
}

// A view of a tensor [experts, rows, ...] whose rows take `row_bytes`.
Plane plane_of(const void* data, const Shape& shape, int64_t row_bytes,
               const ExpertContract::Source& source) {
  return {static_cast<const uint8_t*>(data) + source.first * row_bytes, shape[1] * row_bytes,
          source.step * row_bytes};
}

class ExpertKernel final : public Kernel {
 public:
  ExpertKernel(const Node& node, const ExpertContract& contract, Session& session)
      : session_(session), contract_(contract), sound_(contract.layer.experts) {
    ExpertSource source{.name = node.name, .type = node.input(0).type};
    if (contract.check_scales) source.check = std::bind_front(&ExpertKernel::check_scales, this);
    for (int projection = 0; projection < kProjections; ++projection) {
      const ExpertContract::Source& from = contract.sources[projection];
      if (from.weights < 0) continue;
      Bank& bank = contract_.layer.banks[projection];
      const Value& weights = node.input(from.weights);
      require(weights.host_data, "the data of '", weights.name, "' is not available");
      bank.codes = plane_of(weights.host_data, *weights.shape, row_bytes(bank.format, bank.columns), from);
      tensor_names_[projection] = weights.name;
      if (from.first == 0) source.tensors.push_back(weights);
      if (from.bias >= 0) {
        bank.bias =
            plane_of(convert_bias(node, from.bias), *node.input(from.bias).shape, sizeof(float), from);
      }
    }
    source.layer = contract_.layer;
    if (session.device() == Device::gpu) {
      gpu_layer_ = session.add_experts(std::move(source));
    } else {
      const int64_t bytes = source.layer.experts * source.layer.expert_bytes();
      session.statistics().expert_bytes += bytes;
      session.statistics().resident_bytes += bytes;
    }
  }

  void run(Context& context) override {
    const ExpertLayer& layer = contract_.layer;
    const Tensor input = context.input(0), scores = context.input(1);
    const Tensor mixing = context.input(contract_.mixing_input);
    const int rows = count_rows(input.shape, layer.width(), "input");
    narrow<int>(int64_t{rows} * layer.routing.top_k, "the number of rows times k");
    check_router(scores.shape, rows, layer.experts, contract_.scores_name);
    if (mixing) check_router(mixing.shape, rows, layer.experts, "router_weights");
    const Tensor output = context.output(0, input.shape);
    if (rows == 0) return;
    ExpertCall call{input.data, output.data, input.type, scores.data, mixing.data, scores.type, rows};
    if (session_.device() == Device::cpu) return run_on_cpu(call, context.parallel());
    call.input = aligned_on_gpu(input, context);
    session_.run_experts(gpu_layer_, call, context);
  }

 private:
  const float* convert_bias(const Node& node, int input) {
    const Value& bias = node.input(input);
    std::vector<float>& values = biases_[input];
    if (values.empty()) {
      require(bias.host_data, "the data of '", bias.name, "' is not available");
      values.resize(bias.shape->elements());
      cpu::to_float(bias.host_data, bias.type, std::ssize(values), values.data());
    }
    return values.data();
  }

  void run_on_cpu(const ExpertCall& call, Parallel& parallel) {
    const ExpertLayer& layer = contract_.layer;
    std::vector<cpu::Route> routes(call.rows * layer.routing.top_k);
    cpu::route(layer, call.scores, call.mixing, call.score_type, call.rows, routes.data(), parallel);
    std::bitset<kMaxExperts> used;
    for (const cpu::Route& route : routes) {
      used.set(route.expert);
      if (!contract_.check_scales || sound_[route.expert]) continue;
      check_scales(route.expert, layer.weights_of(route.expert));
      sound_[route.expert] = true;
    }
    cpu::run_layer(layer, routes.data(), call.input, call.output, call.type, call.rows,
                   session_.cpu_precision(call.type), parallel);

    Statistics& statistics = session_.statistics();
    if (call.rows <= session_.options().async_max_tokens) statistics.hits += routes.size();
    statistics.routed_bytes += routes.size() * layer.expert_bytes();
    statistics.distinct_bytes += used.count() * layer.expert_bytes();
  }

  void check_scales(int expert, const ExpertWeights& weights) const {
    for (int projection = 0; projection < kProjections; ++projection) {
      const Bank& bank = contract_.layer.banks[projection];
      const ExpertContract::Source& source = contract_.sources[projection];
      if (const auto block = find_damaged_block(bank.matrix(weights.codes[projection]))) {
        const int row_blocks = bank.columns / block_elements(bank.format);
        fail("'", tensor_names_[projection], "' has a scale that is not finite in expert ", expert, ", row ",
             source.first + *block / row_blocks * source.step, ", block ", *block % row_blocks);
      }
    }
  }

  Session& session_;
  ExpertContract contract_;                   // with its planes
  std::map<int, std::vector<float>> biases_;  // by input
  std::string tensor_names_[kProjections];
  std::vector<std::atomic<bool>> sound_;  // experts whose scales have passed the check
  int gpu_layer_ = -1;
};

}  // namespace

const Shape& expert_weights_shape(const Value& weights, const char* what, int rank) {
  require_bytes(weights, what);
  decline_unless(weights.constant && weights.shape, what, " must be a constant initializer");
  const Shape& shape = *weights.shape;
  require(shape.rank() == rank, what, " must have ", rank, " dimensions, but its shape is ", shape);
  require(shape.elements() > 0, what, " is empty: its shape is ", shape);
  return shape;
}

int count_experts(int64_t size) {
  require(size <= kMaxExperts, "there can be at most ", kMaxExperts, " experts, not ", size);
  return static_cast<int>(size);
}

Routing read_routing(const Node& node, int experts, bool normalize_by_default) {
  const int64_t top_k = node.int_attribute("k").value_or(1), most = std::min(experts, kMaxTopK);
  require(top_k >= 1 && top_k <= most, "k must be from 1 to ", most, " with ", experts, " experts, not ",
          top_k);
  const int64_t normalize = node.int_attribute("normalize_routing_weights").value_or(normalize_by_default);
  require(normalize == 0 || normalize == 1, "normalize_routing_weights must be 0 or 1, not ", normalize);
  return {static_cast<int>(top_k), normalize == 1};
}

float finite_attribute(const Node& node, const char* key, float default_value) {
  const std::optional<float> value = node.float_attribute(key);
  if (value) require(std::isfinite(*value), key, " must be finite, not ", *value);
  return value.value_or(default_value);
}

void check_expert_inputs(const Node& node, const ExpertContract& contract) {
  const Value &input = node.input(0), &scores = node.input(1), &mixing = node.input(contract.mixing_input);
  require_float(input, "input");
  require(scores.type == DType::f32 || scores.type == input.type, contract.scores_name,
          " must be float32 or of the input's type, ", input.type, ", not ", scores.type);
  require(!mixing || mixing.type == scores.type, "router_weights must be ", scores.type, " like ",
          contract.scores_name, ", not ", mixing.type);
  const int rows = input.shape ? count_rows(*input.shape, contract.layer.width(), "input") : -1;
  if (scores.shape) check_router(*scores.shape, rows, contract.layer.experts, contract.scores_name);
  if (mixing.shape) check_router(*mixing.shape, rows, contract.layer.experts, "router_weights");
  require_output(node, input.type);
}

std::unique_ptr<Kernel> create_expert_kernel(const Node& node, const ExpertContract& contract,
                                             Session& session) {
  announce_cpu_kernels(node, session);
  return std::make_unique<ExpertKernel>(node, contract, session);
}

Value infer_expert_output(const Node& node) {
  return {.type = node.input(0).type, .shape = node.input(0).shape};
}

}  // namespace spillway::ops
