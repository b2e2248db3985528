#include "ops/norm/hyper_connection.h"

#include "cuda/norm/hyper_connection.h"
#include "ops/recurrent/contract.h"

namespace spillway::ops {
namespace {

constexpr int kMaxBranches = 1 << 10, kMaxFeatures = 1 << 20, kMaxRank = 1 << 16;

// Input 0: [..., branches, width], or [..., branches x width] where the node states the branches.
struct StreamsInput : cuda::Streams {
  Shape shape, leading;

  StreamsInput(Context& context, int stated_branches) {
    const Tensor tensor = context.input(0);
    const int axes = stated_branches ? 1 : 2;
    shape = tensor.shape;
    require(shape.rank() >= axes, "streams must have ", axes, " or more axes, got ", shape);
    leading = Shape(shape.begin(), shape.end() - axes);
    branches = limited(stated_branches ? stated_branches : shape.end()[-2], 1, kMaxBranches,
                       "the number of branches");
    const int features =
        limited(shape.product(leading.rank(), shape.rank()), 1, kMaxFeatures, "the size of all branches");
    require(features % branches == 0, "num_branches, ", branches, ", does not divide streams, ", shape);
    data = tensor.data, type = tensor.type, width = features / branches;
    rows = limited(leading.elements(), 0, (1 << 30) / branches, "the number of rows");
  }

  // For each row, a tensor of this shape.
  Shape each(std::initializer_list<int64_t> trailing) const {
    Shape whole = leading;
    whole.insert(whole.end(), trailing);
    return whole;
  }

  cuda::StreamGates gates(const Tensor& tensor, const char* name) const {
    const bool by_feature = tensor.shape == each({branches, width}) || tensor.shape == shape;
    require(by_feature || tensor.shape == each({branches}) || tensor.shape == each({branches, 1}), name,
            " must be ", each({branches}), ", ", each({branches, 1}), " or ", each({branches, width}),
            ", got ", tensor.shape);
    return {tensor.data, tensor.type, by_feature};
  }
};

int branches_of(const Node& node, int least) {
  return ranged_attribute(node, "num_branches", 0, least, kMaxBranches);
}

class HyperConnectionPreMix : public Kernel {
 public:
  explicit HyperConnectionPreMix(const Node& node)
      : branches_(branches_of(node, 0)), scale_(node.float_attribute("reduction_scale").value_or(1)) {
    check_types(node, is_float);
    decline_extensions(node, 2, 1, {"num_branches", "reduction_scale"});
  }

  void run(Context& context) override {
    const StreamsInput streams(context, branches_);
    cuda::pre_mix({.streams = streams,
                   .gates = streams.gates(context.input(1), "pre_mix"),
                   .output = context.output(0, streams.each({streams.width})).data,
                   .scale = scale_},
                  context.stream());
  }

 private:
  int branches_;
  float scale_;
};

class HyperConnectionPostMix : public Kernel {
 public:
  explicit HyperConnectionPostMix(const Node& node) : branches_(branches_of(node, 0)) {
    check_types(node, is_float, {1});
    decline_extensions(node, 4, 1, {"num_branches"});
  }

  void run(Context& context) override {
    const StreamsInput streams(context, branches_);
    cuda::post_mix(
        {.streams = streams,
         .gates = streams.gates(context.input(2), "post_mix"),
         .mixing = input_data(context, 3, "stream_mix", streams.each({streams.branches, streams.branches})),
         .block = input_data(context, 1, "block_output", streams.each({streams.width})),
         .output = context.output(0, streams.shape).data},
        context.stream());
  }

 private:
  int branches_;
};

class HyperConnectionLowRankMix : public Kernel {
 public:
  explicit HyperConnectionLowRankMix(const Node& node)
      : branches_(branches_of(node, 1)),
        fixed_{.epsilon = node.float_attribute("epsilon").value_or(1e-5f),
               .silu_alpha = node.float_attribute("silu_alpha").value_or(1),
               .gate_divisor = node.float_attribute("gate_div").value_or(1),
               .gate_factor = node.float_attribute("gate_mul").value_or(1),
               .reduction_scale = node.float_attribute("reduction_scale").value_or(1)} {
    check_types(node, is_float, {1, 2, 3, 4, 5, 6});
    decline_extensions(node, 7, 3,
                       {"epsilon", "gate_div", "gate_mul", "num_branches", "reduction_scale", "silu_alpha"});
    require(fixed_.gate_divisor != 0, "gate_div must not be 0");
    require(bool(node.input(5)) == bool(node.input(6)), "prev_block_output and prev_post_gate come together");
  }

  void run(Context& context) override {
    const StreamsInput streams(context, branches_);
    const Tensor down = context.input(2);
    const int features = branches_ * streams.width;
    require(down.shape.rank() == 2, "down_weight must be [", features, ", rank], got ", down.shape);
    cuda::LowRankMix p = fixed_;
    p.streams = streams;
    p.rank = limited(down.shape[1], 1, kMaxRank, "the rank");
    p.scale = input_data(context, 1, "norm_scale", {features});
    p.down = data_of(down, "down_weight", {features, p.rank});
    p.up = input_data(context, 3, "up_weight", {p.rank, features});
    p.inject = input_data(context, 4, "inject_weight", {features, branches_});
    p.previous_block = input_data(context, 5, "prev_block_output", streams.each({streams.width}));
    p.previous_gates = input_data(context, 6, "prev_post_gate", streams.each({branches_}));
    p.output = context.output(0, streams.each({streams.width})).data;
    p.next_gates = context.output(1, streams.each({branches_})).data;
    p.new_streams = context.output(2, streams.shape).data;
    cuda::low_rank_mix(p, [&](int64_t bytes) { return context.scratch(bytes); }, context.stream());
  }

 private:
  int branches_;
  cuda::LowRankMix fixed_;
};

}  // namespace

void add_hyper_connection_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<HyperConnectionLowRankMix>({"com.microsoft", "HyperConnectionLowRankMix"}));
  list.push_back(with_kernel<HyperConnectionPostMix>({"com.microsoft", "HyperConnectionPostMix"}));
  list.push_back(with_kernel<HyperConnectionPreMix>({"com.microsoft", "HyperConnectionPreMix"}));
}

}  // namespace spillway::ops
