#include "ops/quantized/expert_kernel.h"

#include <bitset>
#include <map>

#include "cpu/layer.h"
#include "formats/integer_layout.h"
#include "ops/quantized/packed_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

// From nibbles [experts, columns, rows] to [experts, rows, columns].
std::vector<uint8_t> transpose_nibbles(const Value& tensor) {
  const int64_t pairs = (*tensor.shape)[1] / 2, length = (*tensor.shape)[2];
  std::vector<uint8_t> result(tensor.shape->elements());
  for (int64_t start = 0; start < std::ssize(result); start += 2 * pairs * length) {
    const uint8_t* from = static_cast<const uint8_t*>(tensor.host_data) + start;
    for (int64_t first = 0; first < pairs; first += 16) {  // so that what is read stays in the cache
      for (int64_t j = 0; j < length; ++j) {
        uint8_t* to = &result[start + 2 * j * pairs];
        for (int64_t i = first; i < first + 16; ++i) {
          const int even = from[2 * i * length + j], odd = from[(2 * i + 1) * length + j];
          to[i] = (even & 15) | odd << 4, to[pairs + i] = even >> 4 | (odd & 0xf0);
        }
      }
    }
  }
  return result;
}

class ExpertKernel final : public Kernel {
 public:
  ExpertKernel(const Node& node, const ExpertContract& contract, Session& session)
      : session_(session), contract_(contract), sound_(contract.layer.experts) {
    const DType type = node.input(0).type;
    offload::ExpertSource source{
        .name = node.name, .type = type, .cpu_precision = session.cpu_precision(type)};
    if (contract.check_scales) source.check = std::bind_front(&ExpertKernel::check_scales, this);
    for (int projection = 0; projection < kProjections; ++projection) {
      const ExpertContract::Source& from = contract_.sources[projection];
      Bank& bank = contract_.layer.banks[projection];
      if (bank.rows == 0) continue;
      for (Part part : {kCodes, kScales, kZeros}) {
        Value tensor = node.input(from.parts[part]);
        if (part == kCodes && from.transposed) transpose(tensor);
        bank.planes[part] = plane_of(tensor);
        if (tensor && bank.first == 0)
          source.tensors.push_back(
              {tensor.host_data, tensor.shape->elements() * size_of(tensor.type), tensor.file});
      }
      bank.bias = plane_of(node.input(from.bias)), bank.factor = plane_of(node.input(from.factor));
      if (!from.factors.empty())
        bank.factor = {reinterpret_cast<const uint8_t*>(from.factors.data()), sizeof(float)};
      tensor_names_[projection] = node.input(from.parts[kCodes]).name;
    }
    if (contract.may_be_prepacked) settle_layout(node);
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
    const auto optional_input = [&](int index) { return index < 0 ? Tensor{} : context.input(index); };
    const Tensor mixing = optional_input(contract_.mixing_input);
    const int rows = count_rows(input.shape, layer.width(), "input");
    narrow<int>(int64_t{rows} * layer.routing.top_k, "the number of rows times k");
    check_router(scores.shape, rows, layer.experts, contract_.scores_name);
    if (mixing) check_router(mixing.shape, rows, layer.experts, "router_weights");
    const Tensor output = context.output(0, input.shape);
    if (rows == 0) return;
    ExpertCall call{input.data, output.data, input.type, scores.data, mixing.data, scores.type, rows};
    call.choice_bias = static_cast<float*>(
        data_of(optional_input(contract_.choice_bias_input), "choice_bias", {layer.experts}));
    if (session_.device() == Device::cpu) return run_on_cpu(call, context.parallel());
    call.input = aligned_on_gpu(input, context);
    session_.run_experts(gpu_layer_, call, context);
  }

 private:
  static Plane plane_of(const Value& tensor) {
    if (!tensor) return {};
    require(tensor.host_data, "the data of '", tensor.name, "' is not available");
    return {static_cast<const uint8_t*>(tensor.host_data),
            tensor.shape->product(1, tensor.shape->rank()) * size_of(tensor.type)};
  }

  // A node whose weights cannot tell follows the one before it, and the first follows its device.
  void settle_layout(const Node& node) {
    const std::optional<ExpertLayer> prepacked = as_prepacked(contract_.layer);
    if (!prepacked) return;
    const std::optional<bool> told = fits_better(*prepacked, contract_.layer);
    bool& is_prepacked = session_.integers_are_prepacked;
    is_prepacked = told.value_or(is_prepacked);
    if (is_prepacked) contract_.layer = *prepacked;
    session_.log()(Severity::info,
                   concat(node.name, ": the weights are read as ", is_prepacked ? "prepacked" : "raw",
                          told ? ", which their scales confirm" : ", which their scales cannot confirm"));
  }

  // Points the tensor at a copy in memory whose rows are contiguous.
  void transpose(Value& tensor) {
    std::vector<uint8_t>& copy = transposed_[plane_of(tensor).data];
    if (copy.empty()) copy = transpose_nibbles(tensor);
    tensor.host_data = copy.data();
    tensor.file.reset();
  }

  void run_on_cpu(const ExpertCall& call, Parallel& parallel) {
    const ExpertLayer& layer = contract_.layer;
    std::vector<cpu::Route> routes(call.rows * layer.routing.top_k);
    cpu::route(layer, call, routes.data(), parallel);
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
    for (Projection projection : {kGate, kUp, kDown}) {
      const Bank& bank = contract_.layer.banks[projection];

      if (const auto block = find_damaged_block(contract_.layer.matrix(projection, weights))) {
        const int row_blocks = bank.columns / block_elements(bank.format);
        fail("'", tensor_names_[projection], "' has a scale that is not finite in expert ", expert, ", row ",
             bank.tensor_row(static_cast<int>(*block / row_blocks)), ", block ", *block % row_blocks);
      }
    }
  }

  Session& session_;
  ExpertContract contract_;  // with its planes
  std::map<const uint8_t*, std::vector<uint8_t>> transposed_;
  std::string tensor_names_[kProjections];
  std::vector<std::atomic<bool>> sound_;  // experts whose scales have passed the check
  int gpu_layer_ = -1;
};

}  // namespace

std::unique_ptr<Kernel> create_expert_kernel(const Node& node, const ExpertContract& contract,
                                             Session& session) {
  announce_cpu_kernels(node, session);
  return std::make_unique<ExpertKernel>(node, contract, session);
}

}  // namespace spillway::ops
